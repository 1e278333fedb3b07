"""How large a job may be. Each limit is well above real use, and input past it is refused at once."""

KIB = 1024
MIB = 1024 * KIB

#: Of all roles together, spares included.
REPLICAS = 16_384
#: One argument, or one ``NAME=value``, in bytes. Linux starts no program with a longer one.
WORD_BYTES = 128 * KIB - 1
#: A role's args and env together. Linux allows 2 MiB, which they share with the inherited environment.
COMMAND_BYTES = MIB
#: The items of ``each``: how many, and the bytes of one and of all as JSON. One must fit in a variable.
ITEMS = 100_000
ITEM_BYTES = 64 * KIB
EACH_BYTES = 32 * MIB
#: Levels of dicts and lists in an argument.
NESTING = 64
#: A role's name becomes part of file names.
ROLE_NAME_BYTES = 128
WORKSPACE_BYTES = 512 * MIB
WORKSPACE_FILES = 100_000
#: A ``.torchxconfig``, or a dict or list that is given as text.
SETTINGS_BYTES = 2 * MIB


def size_text(size: int) -> str:
    for unit, name in ((1024 * MIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")):
        if size >= unit:
            return f"{round(size / unit, 1):g} {name}"
    return f"{size} bytes"
