import { WILDCARD } from '../../resources/delivery';
import { type DeltaDiscoveryRequest, encodeDeltaRequest } from '../../wire/requests';
import { type Answer, TypeFeed } from './type-feed';

/** Servers refuse requests above 4 MiB. This leaves room for the node and for framing. */
const MAX_REQUEST_BYTES = 3.5 * 1024 * 1024;
const FRAMING_BYTES = 4;

/** Delta: requests carry changes only, and each resource has a version of its own. */
export class DeltaFeed extends TypeFeed {
  readonly answersEverySubscription = true;
  protected readonly added = new Set<string>();
  protected readonly dropped = new Set<string>();

  subscribe(name: string): void {
    // A pending unsubscription stands: we evicted the resource, and need it sent again.
    if (this.started) this.added.add(name);
    this.stream.wake();
  }

  unsubscribe(name: string): void {
    if (this.started && !this.added.delete(name)) this.dropped.add(name);
    this.stream.wake();
  }

  lapsed(): void {
    // An expired resource is simply missing from the next stream's initial versions.
  }

  protected askAgain(name: string): void {
    // Naming what only the wildcard covers would leave us subscribed to it.
    if (this.inbox.wildcard && !this.inbox.isNamed(name)) return;
    this.unsubscribe(name);
    this.subscribe(name);
  }

  override reset(): void {
    super.reset();
    this.added.clear();
    this.dropped.clear();
  }

  protected hasChanges(): boolean {
    return this.added.size + this.dropped.size > 0;
  }

  protected sendChanges(): void {
    if (!this.started) return this.sendFirst();
    // These go apart, since servers differ on a name that is in both lists of one request.
    for (const names of batches(this.dropped)) this.send({ resourceNamesUnsubscribe: names });
    for (const names of batches(this.added)) this.send({ resourceNamesSubscribe: names });
    this.added.clear();
    this.dropped.clear();
  }

  protected sendAnswer({ nonce, errorDetail }: Answer): void {
    this.send({ responseNonce: nonce, errorDetail });
  }

  /** Resubscribes, saying what we hold. Only this request can, so what does not fit is doubted. */
  private sendFirst(): void {
    const { inbox } = this;
    const versions = inbox.heldVersions();
    const named = new Set(inbox.names());
    const first = inbox.wildcard ? [WILDCARD] : [];
    const later: string[] = [];
    const initialResourceVersions = Object.create(null) as Record<string, string>;
    let size = 0;
    for (const name of new Set([...named, ...versions.keys()])) {
      const version = versions.get(name);
      if (named.has(name)) size += sizeOf(name);
      if (version !== undefined) size += sizeOf(name) + sizeOf(version);
      const fits = size <= MAX_REQUEST_BYTES || first.length === 0;
      if (named.has(name)) (fits ? first : later).push(name);
      if (version === undefined) continue;
      if (fits) {
        initialResourceVersions[name] = version;
        inbox.trust(name);
      } else {
        inbox.doubt(name);
      }
    }
    this.send({ resourceNamesSubscribe: first, initialResourceVersions });
    for (const names of batches(later)) this.send({ resourceNamesSubscribe: names });
  }

  protected send(request: DeltaDiscoveryRequest): void {
    const { typeUrl } = this.inbox;
    this.stream.send(node => encodeDeltaRequest({ node, typeUrl, ...request }));
  }
}

function sizeOf(text: string): number {
  return Buffer.byteLength(text) + FRAMING_BYTES;
}

function* batches(names: Iterable<string>): Iterable<string[]> {
  let batch: string[] = [];
  let size = 0;
  for (const name of names) {
    batch.push(name);
    size += sizeOf(name);
    if (size < MAX_REQUEST_BYTES) continue;
    yield batch;
    batch = [];
    size = 0;
  }
  if (batch.length > 0) yield batch;
}
