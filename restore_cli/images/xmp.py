"""Editing XMP packets by property. One that needs no edit is kept byte for byte."""

import re
from collections.abc import Callable, Iterator
from xml.dom import minidom
from xml.dom.minidom import Attr, Document, Element

RDF = "http://www.w3.org/1999/02/22-rdf-syntax-ns#"
XMLNS = "http://www.w3.org/2000/xmlns/"
ORIENTATION = re.compile(rb"""(tiff:Orientation(?:\s*=\s*["']|>\s*))([1-8])""")

Rule = Callable[[str, str], str | None]
"""From a property's namespace and name, joined, and its XML: what to call it if it must go."""


def orientation(packet: bytes | None) -> int:
    return int(found[2]) if (found := ORIENTATION.search(packet or b"")) else 1


def upright(packet: bytes) -> bytes:
    return ORIENTATION.sub(rb"\g<1>1", packet)


def without(packet: bytes | None, rule: Rule, lost: list[str]) -> bytes | None:
    """The packet less the properties that `rule` names; None if it cannot be read."""
    if not packet:
        return None
    try:
        document, edited = _parse(packet), False
        for owner, node in list(_properties(document)):
            value = node.value if isinstance(node, Attr) else node.toxml()
            if (name := rule(f"{node.namespaceURI}{node.localName}", value)) is not None:
                lost.append(name)
                if isinstance(node, Attr):
                    owner.removeAttributeNode(node)
                else:
                    owner.removeChild(node)
                edited = True
        return _serialise(document) if edited else packet.rstrip(b"\0")
    except Exception:  # expat and minidom fail in many ways
        lost.append("unreadable XMP")
        return None


def merged(packet: bytes | None, extension: bytes, lost: list[str]) -> bytes | None:
    """One packet from a JPEG's main and extended ones."""
    try:
        document = _parse(packet or b"")
        root = document.getElementsByTagNameNS(RDF, "RDF")[0]
        for description in _descriptions(_parse(extension)):
            copy = root.appendChild(document.importNode(description, True))
            for name, value in description.parentNode.attributes.items():  # type: ignore[union-attr]
                if name.startswith("xmlns:") and not copy.hasAttribute(name):
                    copy.setAttributeNS(XMLNS, name, value)
        return _serialise(document)
    except Exception:
        lost.append("extended XMP")
        return packet


def _parse(packet: bytes) -> Document:
    if b"<!DOCTYPE" in packet:  # XMP has none, and entities could swell without bound
        raise ValueError("a document type")
    return minidom.parseString(packet[packet.find(b"<") : packet.rfind(b">") + 1])


def _serialise(document: Document) -> bytes:
    """Without the namespaces that are no longer used: some readers go by those alone."""
    elements = document.getElementsByTagName("*")
    attributes = [(owner, node) for owner in elements for node in owner.attributes.values()]
    used = {node.namespaceURI for node in (*elements, *(node for _, node in attributes))}
    for owner, node in attributes:
        if node.namespaceURI == XMLNS and node.value not in used:
            owner.removeAttributeNode(node)
    return "".join(node.toxml() for node in document.childNodes).encode()


def _descriptions(document: Document) -> Iterator[Element]:
    for root in document.getElementsByTagNameNS(RDF, "RDF"):
        yield from (node for node in root.childNodes if isinstance(node, Element))


def _properties(document: Document) -> Iterator[tuple[Element, Attr | Element]]:
    for description in _descriptions(document):
        for node in (*description.attributes.values(), *description.childNodes):
            if isinstance(node, Attr | Element) and node.namespaceURI not in (RDF, XMLNS):
                yield description, node
