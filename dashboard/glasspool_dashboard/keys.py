"""Key bindings that act in the order in which they were typed.

Textual runs an ordinary binding once its key has bubbled up, by which time later keys have been
routed. Over a slow link `/proxy` arrives all at once, and would pause the pool instead of
filtering. A priority binding has run before the next key is looked at.
"""

from textual.binding import Binding, BindingType

Keys = list[BindingType]


def key(keys: str, action: str, hint: str = "") -> Binding:
    """Bind keys to an action. A `hint` such as "+/- resize" puts them in the footer."""
    shown, _, does = hint.partition(" ")
    return Binding(keys, action, does, show=bool(hint), key_display=shown, priority=True)
