import { connect, type Socket } from 'node:net';
import { parseAddress } from '../../resources/address';
import { addressesOf } from '../../resources/cluster/endpoints';
import type { Endpoint } from '../../resources/model/clusters';
import { messageOf, XdsError } from '../../util/errors';
import type { Patience } from './patience';

const MAX_PER_CLUSTER = 16;
const MAX_IN_ALL = 64;
const MAX_ADDRESSES = 4;
const MAX_WAIT_MS = 3000;

/** Undefined if nothing is known. */
export type Reach = 'up' | { readonly failure: string | Error } | undefined;

/** Opens a bounded number of connections, sends no request on them, and closes them. */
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
    const { peer } = endpoint;
    const attempts = (peer ? [peer.address] : addressesOf(endpoint)).slice(0, MAX_ADDRESSES).map(
      address =>
        new Promise((resolve, reject) => {
          const socket = connect({ ...parseAddress(address), timeout: waitMs });
          sockets.push(socket);
          socket.on('error', reject).once('connect', () => {
            if (!peer) return resolve(socket);
            peer.secure(socket, 'http2').then(secured => {
              resolve(secured.on('error', reject));
            }, reject);
          });
          socket.once('timeout', () => reject(new Error(`no answer in ${waitMs / 1000} s`)));
        }),
    );
    const reach = await this.patience.within(
      Promise.any(attempts).then<Reach, Reach>(
        () => 'up',
        (all: AggregateError) => ({
          failure: all.errors[0] instanceof XdsError ? all.errors[0] : messageOf(all.errors[0]),
        }),
      ),
    );
    // Node may crash if a socket is destroyed inside its handshake's own callback.
    if (peer) await new Promise(resolve => setImmediate(resolve));
    for (const socket of sockets) socket.destroy();
    return reach;
  }
}
