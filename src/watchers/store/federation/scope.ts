import type { ResourceType } from '../../../resources/resource-type';
import { authorityOf, isXdstp } from '../../../resources/xdstp';
import type { Log } from '../../../util/log';
import type { Subscriber, Subscription } from '../entry';
import type { Resources } from '../store';
import { unlistedAuthority } from '../unlisted';
import { type Authority, Chain } from './chain';

/** Where each name is looked for. */
export interface Directory {
  /** For wildcards, and for names that are not `xdstp:` ones. */
  readonly plain: Authority;
  readonly authorities: ReadonlyMap<string, Authority>;
}

/**
 * The resources of one target, or of all plain watches. Each scope falls back by itself, so that
 * what one target lacks never moves another to a less preferred server (gRFC A71).
 */
export class Scope implements Resources {
  /** Whether any subscriber still sees a server that is no longer in use. */
  handingOver = false;
  private readonly chains = new Map<Authority, Chain>();
  private review: NodeJS.Immediate | undefined;

  constructor(
    private readonly directory: Directory,
    readonly log: Log,
  ) {}

  subscribe<T>(type: ResourceType<T>, name: string, subscriber: Subscriber<T>): Subscription<T> {
    const { plain, authorities } = this.directory;
    const authority = isXdstp(name) ? authorities.get(authorityOf(name)) : plain;
    if (!authority) return unlistedAuthority(type, name);
    const [only, ...fallbacks] = authority.upstreams;
    if (only && fallbacks.length === 0) return only.store.tableOf(type).subscribe(name, subscriber);
    const chain = this.chains.get(authority) ?? new Chain(authority, this);
    this.chains.set(authority, chain);
    return chain.subscribe(type, name, subscriber);
  }

  /** Waits a turn, so that the warming graph has asked for whatever the last response named. */
  reviewSoon(): void {
    this.review ??= setImmediate(() => {
      this.review = undefined;
      const chains = [...this.chains.values()];
      const moved = chains.filter(chain => chain.review()).length > 0;
      this.handingOver = chains.some(chain => chain.handingOver);
      if (moved) return this.reviewSoon();
      // The new server may lack a resource only because its own routes do not need it. That is
      // not known until it has answered for everything.
      if (!chains.some(chain => chain.waiting)) for (const chain of chains) chain.acceptAbsences();
    });
  }
}
