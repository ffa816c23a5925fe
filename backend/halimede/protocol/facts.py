"""Compares what two processes that must agree say of themselves."""


def differences(ours: dict[str, str], theirs: dict[str, str], here: str, there: str) -> list[str]:
    pairs = {name: (theirs.get(name, "absent"), ours.get(name, "absent")) for name in ours | theirs}
    lines = [f"{name:.80} is {a:.80} {there} and {b:.80} {here}" for name, (a, b) in pairs.items() if a != b]
    return ["".join(filter(str.isprintable, line)) for line in lines]  # they came over the network, and go to a log
