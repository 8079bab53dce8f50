// The connection between the process that has the status ports and each other process of its pod.
// It is a socket of our own, since the application's listeners would see a message sent by IPC.
import type { Socket } from 'node:net';
import { StringDecoder } from 'node:string_decoder';
import { isIncrease, type Increase } from '../../filters/istio/registry';
import { isObject } from '../../util/collections';
import { isState, type State } from './process';

/**
 * A link begins as a CONNECT to this, from loopback, with the pod's name in `POD_HEADER`. Unlike an
 * upgrade, that is not something which an application's reverse proxy passes on for its callers.
 */
export const TARGET = 'xds-mesh-status:1';
export const POD_HEADER = 'xds-mesh-pod';

export interface Question {
  readonly id: number;
  readonly wantsMetrics?: boolean;
  /** Whether it is to make its client, though its application has not needed one yet. */
  readonly joins?: boolean;
}

export interface Report {
  /** The `id` of the question that it answers, if any. */
  readonly answers?: number | undefined;
  readonly state?: State;
  readonly increases?: readonly Increase[];
}

/** One report that made no sense would spoil the page, or the pod's readiness, for good. */
export function isReport(message: unknown): message is Report {
  if (!isObject(message)) return false;
  const { state, increases = [] } = message;
  const hasIncreases = Array.isArray(increases) && increases.every(isIncrease);
  return hasIncreases && (state === undefined || isState(state));
}

/** One family's series fit in this, at their limits. */
const MAX_LINE_LENGTH = 32 * 1024 * 1024;

/** Each message is a line of JSON. It never keeps a process alive. */
export class Link<Sent, Received> {
  private line = '';

  /** A message that is malformed, or for which `receive` throws, ends the link. */
  constructor(
    private readonly socket: Socket,
    head: Buffer,
    receive: (message: Received) => void,
  ) {
    if (head.length > 0) socket.unshift(head);
    socket.setNoDelay().unref();
    socket.on('error', () => socket.destroy()).on('end', () => socket.destroy());
    const decoder = new StringDecoder();
    socket.on('data', (chunk: Buffer) => {
      const lines = decoder.write(chunk).split('\n');
      lines[0] = this.line + lines[0];
      this.line = lines.pop() ?? '';
      try {
        for (const line of lines) receive(JSON.parse(line) as Received);
        if (this.line.length > MAX_LINE_LENGTH) socket.destroy();
      } catch {
        socket.destroy();
      }
    });
  }

  /** Whether the other process has stopped reading, so that nothing more should be queued for it. */
  get isStalled(): boolean {
    return this.socket.writableLength > 0;
  }

  send(message: Sent): void {
    if (this.socket.writable) this.socket.write(`${JSON.stringify(message)}\n`);
  }
}
