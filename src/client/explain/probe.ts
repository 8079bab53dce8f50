import { connect, type Socket } from 'node:net';
import { parseAddress } from '../../resources/address';
import { addressesOf } from '../../resources/endpoints';
import type { Endpoint } from '../../resources/model/clusters';
import { messageOf } from '../../util/errors';
import type { Patience } from './patience';

const MAX_PER_CLUSTER = 16;
const MAX_IN_ALL = 64;
const MAX_ADDRESSES = 4;
const MAX_WAIT_MS = 3000;

/** Undefined if nothing is known. */
export type Reach = 'up' | { readonly failure: string | Error } | undefined;

/** Opens a bounded number of connections, sends nothing on them, and closes them. */
export class Prober {
  private left = MAX_IN_ALL;

  constructor(private readonly patience: Patience) {}

  /** As many as may yet be tried, spread evenly from the first to the last. */
  sample<T>(candidates: readonly T[]): T[] {
    const size = this.patience.over ? 0 : Math.min(candidates.length, MAX_PER_CLUSTER, this.left);
    this.left -= size;
    const step = (candidates.length - 1) / (size - 1 || 1);
    return Array.from({ length: size }, (_, i) => candidates[Math.round(i * step)] as T);
  }

  /** It is up if any of its addresses is. */
  async reach(endpoint: Endpoint, connectTimeoutMs: number): Promise<Reach> {
    const waitMs = Math.min(connectTimeoutMs, MAX_WAIT_MS);
    const sockets: Socket[] = [];
    const attempts = addressesOf(endpoint)
      .slice(0, MAX_ADDRESSES)
      .map(
        address =>
          new Promise((resolve, reject) => {
            const socket = connect({ ...parseAddress(address), timeout: waitMs });
            sockets.push(socket);
            socket.once('connect', resolve).on('error', reject);
            socket.once('timeout', () => reject(new Error(`no answer in ${waitMs / 1000} s`)));
          }),
      );
    const reach = await this.patience.within(
      Promise.any(attempts).then<Reach, Reach>(
        () => 'up',
        (all: AggregateError) => ({ failure: messageOf(all.errors[0]) }),
      ),
    );
    for (const socket of sockets) socket.destroy();
    return reach;
  }
}
