// What istiod's gRPC generator needs beyond the protocol, for a node that names a GENERATOR.
import { type Feed, type Inbox, type Update, WILDCARD } from '../../resources/delivery';
import type { Timer } from '../../util/clock';
import type { Log } from '../../util/log';
import { quote } from '../../util/text';
import { DeltaFeed } from './delta';
import type { FeedStream, TypeFeed } from './type-feed';

const LISTENER = 'type.googleapis.com/envoy.config.listener.v3.Listener';
const CLUSTER = 'type.googleapis.com/envoy.config.cluster.v3.Cluster';
/** istiod answers only a request that changes its watch, which this name always does. */
const PLACEHOLDER = 'xds-mesh.invalid:1';
const FIRST_RETRY_MS = 1000;
const MAX_RETRY_MS = 30_000;

/** A Delta feed for the types that istiod mishandles, and undefined for the others. */
export function istioDeltaFeed(inbox: Inbox, stream: FeedStream): TypeFeed | undefined {
  const isMishandled = inbox.typeUrl === LISTENER || inbox.typeUrl === CLUSTER;
  return isMishandled ? new WholeListFeed(inbox, stream) : undefined;
}

/** Warns of a Listener name with no port, whose only other sign may be 15 s of silence. */
export function withPortCheck(feed: TypeFeed, log: Log): Feed {
  if (feed.inbox.typeUrl !== LISTENER) return feed;
  return {
    answersEverySubscription: feed.answersEverySubscription,
    subscribe(name) {
      if (name !== WILDCARD && !/:\d+$/.test(name)) {
        log.warn(
          `Istio names each Listener host:port, so add the service's port to ${quote(name)}`,
        );
      }
      feed.subscribe(name);
    },
    unsubscribe: name => feed.unsubscribe(name),
    lapsed: () => feed.lapsed(),
    refetch: name => feed.refetch(name),
    whenResponsive: (forMs, callback) => feed.whenResponsive(forMs, callback),
  };
}

/**
 * For Listeners and Clusters, istiod replaces its watch with the names in each response, and it
 * answers a request with the names in that request alone. So each request lists them all, and a
 * name that it reported missing, and thereby forgot, is asked for again until it exists.
 */
class WholeListFeed extends DeltaFeed {
  private retryMs = FIRST_RETRY_MS;
  private retryTimer: Timer | undefined;
  private retryIsDue = false;

  override subscribe(name: string): void {
    this.retryMs = FIRST_RETRY_MS;
    super.subscribe(name);
  }

  override received({ removed }: Update): void {
    const wanted = new Set(removed.length > 0 ? this.inbox.names() : []);
    if (!removed.some(name => wanted.has(name))) {
      this.retryMs = FIRST_RETRY_MS;
      return;
    }
    this.retryTimer ??= this.stream.clock.after(this.retryMs, () => {
      this.retryMs = Math.min(this.retryMs * 2, MAX_RETRY_MS);
      this.retryIsDue = true;
      this.stream.wake();
    });
  }

  override reset(): void {
    super.reset();
    this.cancelRetry();
  }

  protected override hasChanges(): boolean {
    // An empty Listener watch means every Listener, so the last names stay until others come.
    if (this.inbox.typeUrl === LISTENER && !this.inbox.wanted) return false;
    return this.retryIsDue || super.hasChanges();
  }

  protected override sendChanges(): void {
    if (!this.started) return super.sendChanges();
    const { inbox, added, dropped } = this;
    const names = new Set(inbox.wildcard ? [WILDCARD, ...inbox.names()] : inbox.names());
    const unwanted = [...dropped].filter(name => !names.has(name));
    // The watch may hold a name that we lack: one that we dropped and took up again, or a
    // Listener that istiod sent unasked. It logs each unknown Cluster, so those go without.
    if (inbox.typeUrl === LISTENER || unwanted.length < dropped.size) names.add(PLACEHOLDER);
    this.send({ resourceNamesSubscribe: [...names], resourceNamesUnsubscribe: unwanted });
    added.clear();
    dropped.clear();
    // The answer reports whatever is still missing.
    this.cancelRetry();
  }

  private cancelRetry(): void {
    this.retryTimer?.cancel();
    this.retryTimer = undefined;
    this.retryIsDue = false;
  }
}
