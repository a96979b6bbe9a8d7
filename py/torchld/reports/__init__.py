"""Ways to show a result. Whatever comes from a wheel is shown as text, never as markup."""
