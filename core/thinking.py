"""A thinking model's reply opens with <think>...</think>. Its template may have written the first tag already."""

OPEN, CLOSE = "<think>", "</think>"


def starts_in_thought(prompt: str | None) -> bool:
    return (prompt or "").rstrip().endswith(OPEN)


class ThinkingSplitter:
    """Parts the thinking from the answer. The whitespace around the tags belongs to neither."""

    def __init__(self, prompt: str | None) -> None:
        self._held = OPEN * starts_in_thought(prompt)
        self._is_decided = self._is_thinking = self._follows_tag = False

    def feed(self, text: str, is_last: bool) -> tuple[str, str]:
        """Returns the new thinking and the new answer."""
        text, self._held = self._held + text, ""
        if not self._is_decided:
            if text.lstrip().startswith(OPEN):
                text, self._is_thinking, self._follows_tag = text.lstrip().removeprefix(OPEN), True, True
            elif OPEN.startswith(text.lstrip()) and not is_last:
                self._held = text
                return "", ""
            self._is_decided = True
        if self._follows_tag:
            text = text.lstrip()
        if not self._is_thinking:
            self._follows_tag &= not text
            return "", text
        thought, closed, answer = text.partition(CLOSE)
        if closed:
            self._is_thinking, self._follows_tag = False, not answer.strip()
            return thought.rstrip(), answer.lstrip()
        before, bracket, after = text.rpartition("<")
        thought = (before if bracket and CLOSE.startswith(bracket + after) and not is_last else text).rstrip()
        self._held = "" if is_last else text[len(thought) :]
        self._follows_tag &= not thought
        return thought, ""
