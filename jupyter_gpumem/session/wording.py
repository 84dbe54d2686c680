"""How a command is written in a notebook, in a script and in a terminal."""

from pathlib import PurePath

from ..results.fixes import Argument, Command, Fix
from ..units import listed
from . import commands


class _Magics:
    unit = "cell"

    def mention(self, verb: str, *targets: Argument) -> str:
        return f"`{self._command(verb, targets)}`"

    def in_a_sentence(self, fix: Fix) -> str:
        steps = [f"`{line}`" for line in self._lines(fix)]
        return listed(steps, len(steps))

    def code(self, fix: Fix) -> str:
        return "\n".join(self._lines(fix))

    def after_a_release(self, restore: Command | None) -> str:
        last_step = "the cells that you need"
        if restore:
            last_step = self.mention(restore.verb, *restore.targets)
        return (
            "Your front end will say that the kernel has died or crashed. If it starts no new one, "
            "as in VS Code, press Restart. "
            f"Then run `%load_ext jupyter_gpumem`, and {last_step}."
        )

    def _lines(self, fix: Fix) -> list[str]:
        return [*fix.statements, *(self._command(verb, targets) for verb, targets in fix.commands)]

    def _command(self, verb: str, targets: tuple[Argument, ...]) -> str:
        return " ".join([commands.MAGIC, verb, *map(_as_a_word, targets)]).strip()


class _Terminal(_Magics):
    """What the terminal cannot do is worded for the notebook that the error came from."""

    def _command(self, verb: str, targets: tuple[Argument, ...]) -> str:
        magic = super()._command(verb, targets)
        if verb in commands.of(commands.TERMINAL):
            return magic.removeprefix("%")
        return magic


class _Python(_Magics):
    unit = "script"

    def code(self, fix: Fix) -> str:
        separator = "; " if fix.is_one_line else "\n"
        return f"import jupyter_gpumem{separator}{super().code(fix)}"

    def after_a_release(self, restore: Command | None) -> str:
        if restore:
            step = self.mention(restore.verb, *restore.targets)
            return f"In the next run, {step} brings the variables back."
        return "No more of the script will run."

    def _command(self, verb: str, targets: tuple[Argument, ...]) -> str:
        arguments = []
        keywords = []
        for target in targets:
            if isinstance(target, PurePath):
                arguments.append(repr(str(target)))
            elif isinstance(target, str) and target.startswith("--"):
                keywords.append(f"{target[2:]}=True")
            else:
                arguments.append(repr(target))
        return f"jupyter_gpumem.{verb or 'account'}({', '.join(arguments + keywords)})"


def _as_a_word(target: Argument) -> str:
    if not isinstance(target, PurePath):
        return str(target)
    quote = '"' if "'" in str(target) else "'"
    return f"{quote}{target}{quote}"


MAGICS = _Magics()
TERMINAL = _Terminal()
PYTHON = _Python()
