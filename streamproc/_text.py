"""Text that may come from users, made safe for a terminal or a log."""


def escaped(text: str) -> str:
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def one_line(text: str) -> str:
    return escaped(" ".join(text.split()))


def indented(text: str) -> str:
    """Lines that cannot pass for log records of their own."""
    return "\n".join(f"    {escaped(line)}" for line in text.rstrip().split("\n"))
