"""A failure in words, as the terminal and the head of a repro script show it."""

from conformance.results import Element, Failure

_WRONG_SHOWN = 5  # Elements. The HTML report shows the whole stretch around them.


def acceptable(element: Element) -> str:
    return element.low if element.low == element.high else f"{element.low} to {element.high}"


def in_words(failure: Failure, *, wrong_shown: int = _WRONG_SHOWN) -> str:
    wrong = [element for element in failure.elements if element.wrong][:wrong_shown]
    lines = [
        failure.call,
        *(f"  {name}: {value}" for name, value in failure.arguments.items()),
        f"{failure.kind}: {failure.detail}" if failure.kind else failure.detail,
        *(f"  result{e.position} is {e.actual}, expected {acceptable(e)}" for e in wrong[1:]),
        failure.diagnosis,
    ]
    return "\n".join(filter(None, lines))
