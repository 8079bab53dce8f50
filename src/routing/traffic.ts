// What an adapter notes of a request or a connection, if one of its filters reports on it.
import type { Socket } from 'node:net';
import type { Endpoint } from '../resources/model/clusters';
import { principalOf, type Principals } from '../security/peer-certificate';
import type { HeaderList } from './http-headers';
import type { Peer } from './request';

/** A gRPC message follows a flag for compression and its own length. */
const PREFIX_BYTES = 5;
/** The `: ` and the line break of a header. */
const LINE_BYTES = 4;

type Counts = Pick<Socket, 'bytesRead' | 'bytesWritten'>;
const NOTHING: Counts = { bytesRead: 0, bytesWritten: 0 };
const callers = new WeakMap<Peer, Principals>();

/** Counts what goes one way. */
export class Meter {
  bytes = 0;
  /** As in Envoy, a gRPC message counts from its first byte. */
  messages = 0;
  private prefixBytes = 0;
  /** The message's length while its prefix is being read, and then what is left of it. */
  private length = 0;

  constructor(private readonly isGrpc: boolean) {}

  count(chunk: Uint8Array | string, encoding?: BufferEncoding): void {
    if (typeof chunk === 'string') {
      if (this.isGrpc) this.count(Buffer.from(chunk, encoding));
      else this.bytes += Buffer.byteLength(chunk, encoding);
      return;
    }
    this.bytes += chunk.length;
    for (let at = 0; this.isGrpc && at < chunk.length;) {
      if (this.prefixBytes < PREFIX_BYTES) {
        if (this.prefixBytes++ === 0) this.messages++;
        else this.length = this.length * 256 + (chunk[at] as number);
        at++;
      } else {
        const taken = Math.min(this.length, chunk.length - at);
        this.length -= taken;
        at += taken;
      }
      if (this.prefixBytes === PREFIX_BYTES && this.length === 0) this.prefixBytes = 0;
    }
  }

  /** Counts a gRPC message that is given without its prefix. */
  countMessage({ length }: Uint8Array): void {
    this.messages++;
    this.bytes += PREFIX_BYTES + length;
  }

  /** Counts a head as HTTP/1.1 would write it. `firstBytes` is the length of its first line. */
  countHead(firstBytes: number, { flat }: HeaderList): void {
    let bytes = firstBytes + LINE_BYTES + (flat.length / 2) * LINE_BYTES;
    for (const text of flat) bytes += text.length;
    this.bytes += bytes;
  }
}

export class Traffic {
  readonly request: Meter;
  readonly response: Meter;
  /** Envoy's response flags, with commas between them. */
  flags = '';
  /** The cluster of a TCP proxy's connection. A request's is in its route. */
  cluster = '';
  /** They are set if it came to a served port over TLS. */
  caller: Principals | undefined = undefined;
  /** Where the last attempt went. */
  upstream:
    | {
        readonly host: { readonly endpoint: Endpoint };
        readonly connection: { readonly principals?: Principals | undefined };
      }
    | undefined = undefined;
  /** It is set while a socket keeps the counts of bytes, and copies them to the meters. */
  refresh: (() => void) | undefined = undefined;

  constructor(readonly isGrpc: boolean) {
    this.request = new Meter(isGrpc);
    this.response = new Meter(isGrpc);
  }

  flag(flag: string | undefined): void {
    if (!flag || this.flags.split(',').includes(flag)) return;
    this.flags = this.flags ? `${this.flags},${flag}` : flag;
  }

  /** Notes which end broke it off, unless a flag says why already. A fault's delay does not. */
  cutShortBy(end: 'caller' | 'endpoint'): void {
    if (this.flags === '' || this.flags === 'DI') this.flag(end === 'caller' ? 'DC' : 'UC');
  }

  /** It must come before any filter can refuse the caller, since a closed socket has no certificate. */
  noteCaller(peer: Peer | undefined): void {
    if (!peer?.secure) return;
    this.caller = callers.get(peer);
    if (this.caller) return;
    this.caller = {
      local: principalOf(peer.localCertificate),
      peer: principalOf(peer.certificate),
    };
    callers.set(peer, this.caller);
  }

  /** Counts all that `socket` carries after the counts in `from`. `side` says whose connection it is. */
  follow(socket: Counts, side: 'caller' | 'endpoint', from = NOTHING): void {
    const { request, response } = this;
    const [read, written] = side === 'caller' ? [request, response] : [response, request];
    const readBefore = read.bytes - from.bytesRead;
    const writtenBefore = written.bytes - from.bytesWritten;
    this.refresh = () => {
      // A TLS socket has no counts between the loss of its handle and its own destruction.
      read.bytes = Math.max(read.bytes, readBefore + socket.bytesRead || 0);
      written.bytes = Math.max(written.bytes, writtenBefore + socket.bytesWritten || 0);
    };
  }
}
