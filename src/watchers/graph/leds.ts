import { LbEndpointCollectionType, LbEndpointType } from '../../resources/cluster/assignment';
import { addressesOf } from '../../resources/cluster/endpoints';
import type { Endpoint, Endpoints, LedsConfig } from '../../resources/model/clusters';
import { isOutage, type XdsError } from '../../util/errors';
import type { Subscriber, Subscription } from '../store/entry';
import type { Resources } from '../store/store';

type Collection = Subscription<Endpoint | readonly Endpoint[]>;

/** Fills in the localities of an assignment whose endpoints come by LEDS. */
export class LedsEndpoints implements Subscriber<unknown> {
  private readonly collections = new Map<string, Collection>();
  private filled: Endpoints | undefined;

  constructor(
    private readonly resources: Resources,
    private readonly owner: { changed(): void },
    /** The assignment in service, which stays until every locality of the next has answered. */
    private serving: Endpoints | undefined,
  ) {}

  changed(): void {
    this.filled = undefined;
    this.owner.changed();
  }

  /** Returns undefined while a locality is on its way. */
  fill(assignment: Endpoints): Endpoints | XdsError | undefined {
    const needed = configsOf(assignment).map(config => this.collectionFor(config));
    const unanswered = assignment === this.serving ? [] : needed.filter(each => !hasAnswered(each));
    if (unanswered.length === 0 && assignment !== this.serving) {
      this.serving = assignment;
      this.filled = undefined;
    }
    const kept = new Set([...configsOf(assignment), ...configsOf(this.serving)].map(keyOf));
    for (const [key, collection] of this.collections) {
      if (!kept.has(key) && this.collections.delete(key)) collection.cancel();
    }
    if (!this.serving) return unanswered.find(({ error }) => error)?.error;

    this.filled ??= this.merge(this.serving);
    const isEmpty = this.filled.priorities.flat().every(({ endpoints }) => endpoints.length === 0);
    return (isEmpty ? this.firstFault(this.serving) : undefined) ?? this.filled;
  }

  cancel(): void {
    for (const collection of this.collections.values()) collection.cancel();
  }

  private collectionFor(config: LedsConfig): Collection {
    const { name, source } = config;
    const known = this.collections.get(keyOf(config));
    if (known) return known;
    const collection: Collection = /\/\*(\?|$)/.test(name)
      ? this.resources.subscribe(LbEndpointType, name, this, source)
      : this.resources.subscribe(LbEndpointCollectionType, name, this, source);
    this.collections.set(keyOf(config), collection);
    return collection;
  }

  /** Of two endpoints with one address, the first wins, as they come in different resources. */
  private merge(assignment: Endpoints): Endpoints {
    const seen = new Set<string>();
    const isFirst = (endpoint: Endpoint): boolean => {
      const addresses = addressesOf(endpoint);
      return !addresses.some(at => seen.has(at)) && addresses.every(at => seen.add(at));
    };
    const priorities = assignment.priorities.map(localities =>
      localities.map(locality => {
        const members = locality.leds && this.collectionFor(locality.leds).covered();
        const listed = members?.flatMap(({ value }) => value ?? []) ?? locality.endpoints;
        return { ...locality, endpoints: listed.filter(isFirst) };
      }),
    );
    return { ...assignment, priorities };
  }

  /** A removal is left out: an empty collection is sent as one, and it is no passing gap. */
  private firstFault(assignment: Endpoints): XdsError | undefined {
    return configsOf(assignment)
      .flatMap(config => this.collectionFor(config).covered())
      .map(({ error }) => error)
      .find(error => error?.stage === 'resource' && error.code !== 'RESOURCE_REMOVED');
  }
}

function configsOf(assignment: Endpoints | undefined): LedsConfig[] {
  return assignment?.priorities.flat().flatMap(({ leds }) => leds ?? []) ?? [];
}

function keyOf({ name, source }: LedsConfig): string {
  return `${source?.key} ${name}`;
}

function hasAnswered(collection: Collection): boolean {
  return collection.covered().some(({ value, error }) => value ?? (error && !isOutage(error)));
}
