"""Pages and pictures are built as trees of elements, never by joining strings. So a user's text stays text."""

from xml.etree.ElementTree import Element, SubElement


def add(parent: Element, tag: str, text: str = "", **attributes: str | float) -> Element:
    """An attribute `text_anchor` is written `text-anchor`, and `class_` is written `class`."""
    child = SubElement(parent, tag)
    child.text = _printable(text)
    for name, value in attributes.items():
        written = _printable(value) if isinstance(value, str) else str(round(value, 2))
        child.set(name.rstrip("_").replace("_", "-"), written)
    return child


def _printable(text: str) -> str:
    """XML has no way to write a control character."""
    if text.replace("\n", "").isprintable():
        return text
    return "".join(character if character.isprintable() or character == "\n" else "?" for character in text)
