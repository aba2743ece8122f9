// What any LapseDB client needs: a channel, a token, error reasons, and retries.

import { setTimeout as sleep } from "node:timers/promises";

import type { CallOptions, ChannelCredentials, ClientOptions, ServiceError } from "@grpc/grpc-js";
import { Metadata, credentials, status } from "@grpc/grpc-js";

import { ErrorInfo, RetryInfo } from "./generated/google/rpc/error_details.js";
import { Status } from "./generated/google/rpc/status.js";

const TIMEOUT_MILLISECONDS = 30_000;

type Service<Client> = new (address: string, transport: ChannelCredentials, options: ClientOptions) => Client;

export function connect<Client>(service: Service<Client>): Client {
  const endpoint = new URL(process.env.LAPSEDB_ENDPOINT ?? "http://127.0.0.1:50051");
  const plain = endpoint.protocol === "http:";
  if (!plain && endpoint.protocol !== "https:") throw new Error("LAPSEDB_ENDPOINT must start with http:// or https://");
  const address = `${endpoint.hostname}:${endpoint.port || (plain ? 80 : 443)}`;
  // By default gRPC waits up to two minutes to reconnect.
  const options = { "grpc.max_reconnect_backoff_ms": 2_000 };
  return new service(address, plain ? credentials.createInsecure() : credentials.createSsl(), options);
}

function isServiceError(error: unknown): error is ServiceError {
  return error instanceof Error && "metadata" in error;
}

function detail<Detail>(error: ServiceError, name: string, type: { decode(bytes: Uint8Array): Detail }) {
  const [bytes] = error.metadata.get("grpc-status-details-bin");
  const details = bytes instanceof Buffer ? Status.decode(bytes).details : [];
  const found = details.find(({ typeUrl }) => typeUrl === `type.googleapis.com/google.rpc.${name}`);
  return found && type.decode(found.value);
}

/** The server's reason, such as THROTTLED, or the code of an error that it did not send. */
function reason(error: ServiceError): string {
  return detail(error, "ErrorInfo", ErrorInfo)?.reason ?? status[error.code];
}

export function hasReason(error: unknown, wanted: string): boolean {
  return isServiceError(error) && reason(error) === wanted;
}

export function describe(error: unknown): string {
  return isServiceError(error) ? `${reason(error)}: ${error.details}` : String(error);
}

type Callback<Reply> = (error: ServiceError | null, reply: Reply) => void;
type Start<Reply> = (metadata: Metadata, options: CallOptions, callback: Callback<Reply>) => unknown;

function callOnce<Reply>(start: Start<Reply>): Promise<Reply> {
  const metadata = new Metadata();
  if (process.env.LAPSEDB_TOKEN) metadata.set("authorization", `Bearer ${process.env.LAPSEDB_TOKEN}`);
  return new Promise((resolve, reject) => {
    start(metadata, { deadline: Date.now() + TIMEOUT_MILLISECONDS }, (error, reply) => {
      if (error) reject(error);
      else resolve(reply);
    });
  });
}

/**
 * Repeats a call for as long as the server is throttling, away or unsure, until `signal` is aborted.
 *
 * After UNKNOWN, a timeout or a broken connection the call may have been applied, so this is only
 * for calls that are harmless twice, as all of ExpirationService's are. An item write is not:
 * read the item first, as the Python example does.
 */
export async function callRepeatable<Reply>(start: Start<Reply>, signal?: AbortSignal): Promise<Reply> {
  const passing = [status.UNAVAILABLE, status.UNKNOWN, status.DEADLINE_EXCEEDED, status.CANCELLED];
  for (let backoff = 100; ; backoff = Math.min(backoff * 2, 2_000)) {
    try {
      return await callOnce(start);
    } catch (error) {
      if (!isServiceError(error)) throw error;
      const advice = detail(error, "RetryInfo", RetryInfo)?.retryDelay;
      if (!advice && !passing.includes(error.code)) throw error;
      const delay = advice ? Number(advice.seconds) * 1_000 + advice.nanos / 1e6 : backoff;
      console.error(`${describe(error)} (retrying in ${delay} ms)`);
      await sleep(delay * (1 + Math.random() / 5), undefined, { signal });
    }
  }
}
