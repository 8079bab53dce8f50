import type { XdsDump } from '../inspect/dump';

/** What a mesh that is not fed by xDS adds for those who look inside it. */
export interface Dialect {
  /** Adds its own servers to a dump that has none, and puts the rest in its own words. */
  dump(dump: XdsDump): XdsDump;
}
