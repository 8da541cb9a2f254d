"""Line editing with prompt_toolkit, in a thread, so that jobs and servers go on while you type."""

import sys
import termios

import trio
from prompt_toolkit import PromptSession
from prompt_toolkit.history import InMemoryHistory
from prompt_toolkit.input.typeahead import clear_typeahead
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output.vt100 import Vt100_Output

_CLOSE_TIMEOUT = 2


class Editor:
    """Messages have a history. Answers have none, so that the up arrow cannot bring back a `y`."""

    def __init__(self) -> None:
        keys = KeyBindings()
        keys.add("escape", "enter")(lambda event: event.current_buffer.newline())
        output = Vt100_Output.from_pty(sys.stdout)
        output.enable_cpr = False  # only menus need it, and some terminals never answer
        self._session = PromptSession[str](key_bindings=keys, output=output)
        self._messages = InMemoryHistory()

    def discard_typeahead(self) -> None:
        termios.tcflush(sys.stdin, termios.TCIFLUSH)
        clear_typeahead(self._session.input)

    async def read(self, prompt: str, is_message: bool) -> str:
        """Raises `EOFError` at Ctrl-D, and `KeyboardInterrupt` at Ctrl-C."""
        session, closed, token = self._session, trio.Event(), trio.lowlevel.current_trio_token()
        session.default_buffer.history = self._messages if is_message else InMemoryHistory()

        def edit() -> str:
            try:
                return session.prompt([("bold", prompt)], handle_sigint=False)
            finally:
                token.run_sync_soon(closed.set)

        try:
            return await trio.to_thread.run_sync(edit, abandon_on_cancel=True)
        finally:
            if (loop := session.app.loop) is not None:
                loop.call_soon_threadsafe(session.app.exit)
                # Shielded, because the terminal stays in raw mode until the thread has left.
                with trio.move_on_after(_CLOSE_TIMEOUT, shield=True):
                    await closed.wait()
