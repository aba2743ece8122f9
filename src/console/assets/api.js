// Calls the API through the server's JSON bridge, with the token that was typed into this tab.

const TOKEN = "lapsedb.token";
/** A watch gets a reply every 15 seconds, so one that is silent this long has lost its connection. */
const SILENCE = 40_000;

export class Failure extends Error {
  /** @param {{code: string, message: string, reason?: string, metadata?: Record<string, string>, retryDelay?: string}} error */
  constructor({ code, message, reason = "", metadata = {}, retryDelay }) {
    super(message);
    this.code = code;
    this.reason = reason;
    this.metadata = metadata;
    this.retryDelay = retryDelay;
  }

  /** @param {unknown} error */
  static from(error) {
    return error instanceof Failure ? error : new Failure({ code: "", message: /** @type {Error} */ (error).message });
  }

  /** Whether asking again is of no use with this token, on this address. */
  get isOutOfReach() {
    return this.code === "PERMISSION_DENIED" || this.code === "UNIMPLEMENTED";
  }

  get isPassing() {
    return ["UNREACHABLE", "UNAVAILABLE", "RESOURCE_EXHAUSTED"].includes(this.code);
  }
}

export const session = {
  token: () => sessionStorage.getItem(TOKEN),
  /** @param {string} token */
  signIn: (token) => sessionStorage.setItem(TOKEN, token),
  signOut: () => sessionStorage.removeItem(TOKEN),
  /** @type {(failure: Failure) => void} */
  onRefused: () => {},
  /** @type {(reachable: boolean) => void} */
  onContact: () => {},
};

/** Until they are known, the page offers everything. The server judges each call in any case. @type {string[] | undefined} */
let roles;

/** @param {string} role */
export const may = (role) => roles?.includes(role) ?? true;

/** Asks which roles the token has. */
export async function readRoles() {
  const token = session.token();
  const reply = await post("roles", {}).then((response) => response.json());
  if (token !== session.token()) return;
  roles = reply.roles;
  document.body.classList.toggle("read-only", !may("admin"));
}

/** @param {AbortSignal} [signal] */
function unreachable(signal) {
  signal?.throwIfAborted();
  session.onContact(false);
  return new Failure({ code: "UNREACHABLE", message: "the server did not answer" });
}

/** @param {ConstructorParameters<typeof Failure>[0]} error @param {string | null} token That of the call. */
function refused(error, token) {
  const failure = new Failure(error);
  // A late refusal of an earlier token must not sign the present one out.
  if (failure.code === "UNAUTHENTICATED" && token === session.token()) session.onRefused(failure);
  return failure;
}

/** @param {string} path @param {object} request @param {AbortSignal} [signal] */
async function post(path, request, signal) {
  const token = session.token();
  const headers = { "content-type": "application/json", ...(token && { authorization: `Bearer ${token}` }) };
  const options = { method: "POST", headers, body: JSON.stringify(request), signal };
  const response = await fetch(`api/${path}`, options).catch(() => Promise.reject(unreachable(signal)));
  // An error in any other form is a proxy's.
  const body = response.ok ? undefined : await response.json().catch(() => undefined);
  if (!response.ok && !body?.error?.code) {
    throw Object.assign(unreachable(signal), { message: `the server's address answered HTTP ${response.status}` });
  }
  session.onContact(true);
  if (!response.ok) throw refused(body.error, token);
  return response;
}

/**
 * @template {keyof Replies} Method
 * @param {Method} method @param {object} request @param {AbortSignal} [signal]
 * @returns {Promise<Replies[Method]>}
 */
export async function call(method, request, signal) {
  const response = await post(`lapsedb.v1.${method}`, request, signal);
  const reply = await response.json().catch(() => Promise.reject(unreachable(signal)));
  signal?.throwIfAborted();
  return reply;
}

/**
 * The replies of a watch. It ends only by throwing, or when its reader leaves.
 * @template Entry
 * @param {string} method @param {object} request @param {AbortSignal} signal
 * @returns {AsyncGenerator<{cursor: string, expirations?: Entry[], changes?: Entry[]}>}
 */
export async function* watch(method, request, signal) {
  const token = session.token();
  const response = await post(`lapsedb.v1.${method}`, request, signal);
  const reader = /** @type {ReadableStream} */ (response.body).pipeThrough(new TextDecoderStream()).getReader();
  const close = () => reader.cancel().catch(() => {});
  try {
    for (let unfinished = ""; ;) {
      const watchdog = setTimeout(close, SILENCE);
      const { value } = await reader.read().catch(() => ({ value: undefined }));
      clearTimeout(watchdog);
      if (value === undefined) throw new Failure({ code: "UNREACHABLE", message: "the connection was lost" });
      const lines = value.split("\n");
      lines[0] = unfinished + lines[0];
      unfinished = lines.pop() ?? "";
      for (const line of lines) {
        signal.throwIfAborted();
        const { result, error } = JSON.parse(line);
        if (error) throw refused(error, token);
        yield result;
      }
    }
  } finally {
    close();
  }
}
