"""How a command is written in a notebook, in a script and in a terminal."""

from pathlib import PurePath

from ..results.fixes import Argument, Command, Fix
from ..units import listed

_IN_THE_TERMINAL = ("", "processes", "kill", "explain", "doctor", "pick")


class _Magics:
    unit = "cell"

    def mention(self, verb: str, *targets: Argument) -> str:
        return f"`{self._command(verb, targets)}`"

    def in_a_sentence(self, fix: Fix) -> str:
        steps = [f"`{each}`" for each in fix.statements]
        steps += [self.mention(verb, *targets) for verb, targets in fix.commands]
        return listed(steps, len(steps))

    def code(self, fix: Fix) -> str:
        return "\n".join([*fix.statements, *(self._command(*each) for each in fix.commands)])

    def after_a_release(self, restore: Command | None) -> str:
        step = (
            self.mention(restore.verb, *restore.targets) if restore else "the cells that you need"
        )
        return (
            "Your front end will say that the kernel has died or crashed. If it starts no new one, "
            f"as in VS Code, press Restart. Then run `%load_ext jupyter_gpumem`, and {step}."
        )

    def _command(self, verb: str, targets: tuple[Argument, ...]) -> str:
        return " ".join(["%gpumem", verb, *map(_as_a_word, targets)]).strip()


class _Terminal(_Magics):
    """What the terminal cannot do is worded for the notebook that the error came from."""

    def _command(self, verb: str, targets: tuple[Argument, ...]) -> str:
        magic = super()._command(verb, targets)
        return magic.removeprefix("%") if verb in _IN_THE_TERMINAL else magic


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
        flags = [str(target) for target in targets if str(target).startswith("--")]
        arguments = [_as_a_literal(target) for target in targets if target not in flags]
        arguments += [f"{flag[2:]}=True" for flag in flags]
        return f"jupyter_gpumem.{verb or 'account'}({', '.join(arguments)})"


def _as_a_word(target: Argument) -> str:
    if not isinstance(target, PurePath):
        return str(target)
    quote = '"' if "'" in str(target) else "'"
    return f"{quote}{target}{quote}"


def _as_a_literal(target: Argument) -> str:
    return repr(str(target) if isinstance(target, PurePath) else target)


MAGICS, TERMINAL, PYTHON = _Magics(), _Terminal(), _Python()
