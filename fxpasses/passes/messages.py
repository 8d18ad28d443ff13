"""Other people's messages, cut to fit in ours."""


def first_line(error: BaseException | str) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
