"""The desk's web app: the page, the agent behind it, and who may do what."""

import hashlib
import secrets
from pathlib import Path

import attrs
import msgspec
import trio
from agent import agent
from shop import Account
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from trio_agent import Message, ModelClient, RunConflictError, Store
from trio_agent.integrations.asgi import Caller, create_app

YEAR = 365 * 24 * 3600


class Note(msgspec.Struct, rename="camel"):
    """A message from a customer whose refund is waiting for a manager."""

    thread_id: str
    id: str
    content: str


@attrs.frozen
class Desk:
    """The desk's routes. A real shop would put its own sign-in in place of the cookie and key."""

    client: ModelClient
    store: Store
    database: Path
    manager_key: str

    def create_app(self) -> Starlette:
        chat = create_app(agent, client=self.client, store=self.store, identify=self.identify)
        routes = [
            Mount("/agent", chat),
            Route("/account", self.sign_in, methods=["POST"]),
            Route("/note", self.add_note, methods=["POST"]),
            Route("/queue", self.list_queue),
            Mount("/", StaticFiles(directory=Path(__file__).with_name("page"), html=True)),
        ]
        return Starlette(routes=routes, lifespan=chat.lifespan, max_body_size=2**16)

    def identify(self, request: Request) -> Caller:
        if customer := request.headers.get("x-customer"):  # a manager, in this customer's chat
            self.require_manager(request)
            account = Account(self.database, customer)
            return Caller(customer, account, decides=["approval"], by="manager")
        account = self.account_of(request.cookies.get("session"))
        return Caller(account.customer, account, decides=())  # who can withdraw, but not approve

    def require_manager(self, request: Request) -> None:
        given = request.headers.get("authorization", "").removeprefix("Bearer ")
        if not secrets.compare_digest(given.encode(), self.manager_key.encode()):
            raise HTTPException(401, "That is not the manager's key.")

    def account_of(self, session: str | None) -> Account:
        if not session:
            raise HTTPException(401, "You are signed out. Reload the page.")
        return Account(self.database, hashlib.sha256(session.encode()).hexdigest()[:16])

    async def sign_in(self, request: Request) -> Response:
        """Give the visitor's orders, and a cookie that outlives the browser."""
        session = request.cookies.get("session") or secrets.token_urlsafe()
        response = JSONResponse(await trio.to_thread.run_sync(self.account_of(session).open))
        secure = request.url.scheme == "https"
        response.set_cookie("session", session, max_age=YEAR, httponly=True, secure=secure)
        return response

    async def add_note(self, request: Request) -> Response:
        """Add a message to a paused run. The refund keeps waiting, and the model reads it later."""
        account = self.account_of(request.cookies.get("session"))
        if request.headers.get("content-type") != "application/json":  # a form on another site
            raise HTTPException(415, "The Content-Type must be application/json.")
        try:
            note = msgspec.json.decode(await request.body(), type=Note)
        except msgspec.DecodeError as error:
            raise HTTPException(400, str(error)) from None

        thread = {"user": account.customer, "thread_id": note.thread_id}
        waiting = await self.store.list(status="waiting_for_human", metadata=thread)
        run = await self.store.load(waiting[0].id) if waiting else None
        changed = HTTPException(409, "The refund has just been decided.")
        if run is None or run.pause is None:
            raise changed
        if all(message.id != note.id for message in run.messages):  # the page may try twice
            message = Message("user", note.content, id=note.id)
            try:
                await agent.continue_run(
                    run, human_input=message, client=self.client, store=self.store, deps=account
                )
            except RunConflictError:
                raise changed from None
        return Response(status_code=204)

    async def list_queue(self, request: Request) -> Response:
        """List the chats that wait for a manager, oldest first."""
        self.require_manager(request)
        waiting = await self.store.list(status="waiting_for_human", agent_id=agent.id)
        return JSONResponse(
            [
                {
                    "customer": run.metadata["user"],
                    "threadId": run.metadata["thread_id"],
                    "version": f"{run.id} {run.updated_at}",
                }
                for run in reversed(waiting)
            ]
        )
