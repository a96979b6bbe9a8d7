"""Which of a macro's attributes go to the other targets that it declares."""

def helper_attrs(kwargs):
    """The attributes of a private target that serves the one with these `kwargs`."""
    shared = ("compatible_with", "restricted_to", "target_compatible_with", "testonly")
    attrs = {name: kwargs[name] for name in shared if name in kwargs}
    return dict(attrs, tags = ["manual"], visibility = ["//visibility:private"])

def shared_with_check(kwargs):
    """Those of a target's attributes that its `NAME.check` has too.

    Args:
      kwargs: The target's attributes.

    Returns:
      Neither its `exec_properties` nor most tags: they may ask for a GPU, which a check does not need.
    """
    shared = ("compatible_with", "restricted_to", "target_compatible_with", "visibility")
    attrs = {name: kwargs[name] for name in shared if name in kwargs}
    return dict(attrs, tags = [tag for tag in kwargs.get("tags") or [] if tag == "manual"])

def extended(value, more):
    """An attribute's value, be it None, a sequence or a `select()`, with more items."""
    if type(value) == "depset":
        return value.to_list() + more
    return (value if type(value) == "select" else list(value or [])) + more
