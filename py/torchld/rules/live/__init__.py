"""`--live`: has the real loader open each file, and compares that with the static verdict."""
