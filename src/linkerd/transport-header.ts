// What a caller says first on a sidecar's inbound port: which of the pod's ports it is for.
import type { Duplex } from 'node:stream';
import type { Clock } from '../util/clock';
import { messageOf } from '../util/errors';
import { quote } from '../util/text';
import { transport as sent } from '../wire/generated/linkerd-requests';
import { transport as received } from '../wire/generated/linkerd-transport-header';
import { isDnsName } from './identity/names';

export interface TransportHeader {
  readonly port: number;
  /** The service that a multicluster gateway is to pass the connection to, if any. */
  readonly name: string;
  /** It is unset if the server is to find out, or to take the bytes as they come. */
  readonly protocol?: 'http1' | 'http2' | undefined;
}

/** A header is sent if, and only if, the handshake agreed on this. */
export const HEADER_ALPN = 'transport.l5d.io/v1';

const PREFACE = Buffer.from(`${HEADER_ALPN}\r\n\r\n`);
const MESSAGE_START = PREFACE.length + 4;
/** One with the longest name there can be takes under 300. */
const MAX_MESSAGE_BYTES = 16 * 1024;
const TIMEOUT_MS = 10_000;

export function encodeHeader({ port, name, protocol }: TransportHeader): Buffer {
  const sessionProtocol = protocol ? { [protocol]: {} } : null;
  const fields = { port, name: name || null, sessionProtocol };
  const message = sent.l5d.io.TransportHeader.encode(fields).finish();
  const length = Buffer.alloc(4);
  length.writeUInt32BE(message.length);
  return Buffer.concat([PREFACE, length, message]);
}

function decode(message: Uint8Array): TransportHeader {
  const { port, name, sessionProtocol } = received.l5d.io.TransportHeader.decode(message);
  if (port < 1 || port > 65535) throw new Error(`its port is ${port}`);
  if (name && !isDnsName(name)) throw new Error(`its name, ${quote(name)}, is not a DNS name`);
  return { port, name, protocol: sessionProtocol?.kind };
}

/**
 * The header that `bytes` begin with, and how many of them it takes, or undefined if more are needed.
 * Throws as soon as they cannot be one.
 */
export function parseHeader(bytes: Buffer): { header: TransportHeader; size: number } | undefined {
  if (!bytes.subarray(0, PREFACE.length).equals(PREFACE.subarray(0, bytes.length))) {
    throw new Error('the connection does not begin with a transport header');
  }
  if (bytes.length < MESSAGE_START) return undefined;
  const length = bytes.readUInt32BE(PREFACE.length);
  if (length > MAX_MESSAGE_BYTES) {
    throw new Error(`the transport header is ${length} bytes, above the limit of 16 KiB`);
  }
  const size = MESSAGE_START + length;
  if (bytes.length < size) return undefined;
  try {
    return { header: decode(bytes.subarray(MESSAGE_START, size)), size };
  } catch (cause) {
    throw new Error(`the transport header is malformed: ${messageOf(cause)}`, { cause });
  }
}

/**
 * Takes the header off a new connection, and leaves what follows it to be read. If the header is
 * malformed, too large or too slow, this destroys the socket and rejects.
 */
export function readHeader(socket: Duplex, clock: Clock): Promise<TransportHeader> {
  return new Promise((resolve, reject) => {
    let bytes = Buffer.alloc(0);
    const finish = (): void => {
      timer.cancel();
      socket.off('readable', read).off('end', ended).off('close', ended);
    };
    const fail = (error: Error): void => {
      finish();
      socket.destroy();
      reject(error);
    };
    const ended = (): void => fail(new Error('the connection ended before its transport header'));
    const read = (): void => {
      for (let chunk; (chunk = socket.read() as Buffer | null);) {
        bytes = Buffer.concat([bytes, chunk]);
        let parsed;
        try {
          parsed = parseHeader(bytes);
        } catch (error) {
          return fail(error as Error);
        }
        if (!parsed) continue;
        finish();
        if (parsed.size < bytes.length) socket.unshift(bytes.subarray(parsed.size));
        // Node takes a tick to notice that `readable` has no listener, and won't flow until then.
        return process.nextTick(resolve, parsed.header);
      }
    };
    const timer = clock.after(TIMEOUT_MS, () =>
      fail(new Error(`no whole transport header came within ${TIMEOUT_MS / 1000} s`)),
    );
    // It stays, for an error that comes before the next reader listens. `close` follows any error.
    socket.on('error', () => undefined);
    socket.on('readable', read).on('end', ended).on('close', ended);
    if (socket.destroyed || socket.readableEnded) ended();
  });
}
