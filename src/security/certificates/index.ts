import { ConfigSource } from '../../resources/model/config-source';
import type { CommonTls } from '../../resources/model/tls';
import type { TlsHandle, TlsSide } from './handle';
import { type Origins, Supply } from './supply';

/** The certificates of all that one client secures: its channels and its servers. */
export class Certificates {
  readonly #supplies = new Map<string, { supply: Supply; users: number }>();
  readonly #origins: Origins;
  #isClosed = false;

  constructor(origins: Origins) {
    this.#origins = origins;
  }

  open(tls: CommonTls, side: TlsSide): TlsHandle {
    const { identity, trust, minVersion, maxVersion } = tls;
    // Names are left out, so clusters that differ only in whom they expect share one context.
    const key = JSON.stringify(
      [side, identity, trust?.roots, minVersion, maxVersion],
      (_, value: unknown) => (value instanceof ConfigSource ? value.key : value),
    );
    const shared = this.#supplies.get(key) ?? {
      supply: new Supply(tls, side, this.#origins),
      users: 0,
    };
    const { supply } = shared;
    this.#supplies.set(key, shared);
    shared.users++;
    if (this.#isClosed) supply.close();
    let isOpen = true;
    return {
      ready: () => supply.ready(),
      current: () => supply.current(),
      close: () => {
        if (!isOpen) return;
        isOpen = false;
        shared.users--;
        // Later, so that a user who closes and reopens keeps the last good files.
        queueMicrotask(() => {
          if (shared.users > 0 || this.#supplies.get(key) !== shared) return;
          this.#supplies.delete(key);
          supply.close();
        });
      },
    };
  }

  close(): void {
    this.#isClosed = true;
    for (const { supply } of this.#supplies.values()) supply.close();
  }
}
