import type { Feed, Inbox } from '../../resources/delivery';
import { isSameType, wrongType } from '../../resources/type-url';
import type { Timer } from '../../util/clock';
import type { Environment } from '../../util/environment';
import { messageOf, XdsError } from '../../util/errors';
import { runInSlices } from '../../util/slices';
import { truncate } from '../../util/text';
import { parseResponseJson, readDiscoveryJson } from '../json-response';
import type { Response } from '../responses';
import { type Limits, type Outcome, post, type RestServer } from './post';

const INVALID_ARGUMENT = 3;
/** A poll that begins this long after its time was held up by a stall of ours. */
const LATE_MS = 100;

export interface RestSettings extends Limits {
  readonly servers: readonly [RestServer, ...RestServer[]];
  readonly refreshMs: number;
  /** In its JSON form. */
  readonly node: object;
}

/** Polls for one resource type, one request at a time. */
export class Poller implements Feed {
  readonly answersEverySubscription = true;
  private server: RestServer;
  private state: 'resting' | 'polling' | 'closed' = 'resting';
  /** The request in flight, or the wait for the next. */
  private pending: Timer | undefined;
  private waking: NodeJS.Immediate | undefined;
  /** Names were added since the last request began. */
  private hasNewNames = false;
  /** Counts the reasons to have everything sent again, and `resent` those that were met. */
  private resends = 0;
  private resent = 0;
  /** Set during a late poll, and holds the expiries that wait for it. */
  private heldExpiries: Set<() => void> | undefined;
  private nonce = '';
  private nack: string | undefined;
  /** Since the last poll that worked. */
  private failures = 0;
  private readonly lastErrors = new Map<RestServer, XdsError>();

  constructor(
    private readonly inbox: Inbox,
    private readonly path: string,
    private readonly settings: RestSettings,
    private readonly env: Environment,
  ) {
    this.server = settings.servers[0];
  }

  subscribe(): void {
    // go-control-plane answers 304 to a version that it knows, even if the names are new.
    this.resends++;
    this.hasNewNames = true;
    this.waking ??= setImmediate(() => {
      this.waking = undefined;
      if (this.state === 'resting' && this.hasNewNames) this.poll();
    });
  }

  unsubscribe(): void {
    // The next poll leaves the name out.
  }

  lapsed(): void {
    this.resends++;
  }

  refetch(): void {
    this.resends++;
  }

  afterLateRenewal(callback: () => void): Timer | undefined {
    const held = this.heldExpiries?.add(callback);
    return held && { cancel: () => void held.delete(callback) };
  }

  close(): void {
    this.state = 'closed';
    this.pending?.cancel();
    clearImmediate(this.waking);
  }

  private poll(): void {
    const { inbox, settings, resends, nack } = this;
    this.pending?.cancel();
    this.hasNewNames = false;
    this.state = inbox.wanted ? 'polling' : 'resting';
    if (!inbox.wanted) return this.releaseExpiries();
    // Only a delivery renews a TTL, so we must not be answered with 304 while we hold one.
    const wantsAll = resends > this.resent || inbox.holdsExpiring();
    const json = JSON.stringify({
      version_info: wantsAll ? undefined : inbox.version || undefined,
      node: settings.node,
      resource_names: inbox.wildcard ? [] : inbox.names(),
      type_url: inbox.typeUrl,
      response_nonce: this.nonce || undefined,
      error_detail: nack && { code: INVALID_ARGUMENT, message: nack },
    });
    this.pending = post(this.server, this.path, json, settings, this.env.clock, outcome => {
      this.received(outcome, resends);
    });
  }

  private received(outcome: Outcome, resends: number): void {
    if ('problem' in outcome) return this.failed(outcome.problem, outcome.reached);
    let response: Response | undefined;
    try {
      response = outcome.body && this.read(outcome.body);
    } catch (error) {
      return this.failed(truncate(messageOf(error), 500), true);
    }
    this.failures = 0;
    for (const { message } of this.lastErrors.values()) this.env.log.forget(message);
    this.lastErrors.clear();
    this.inbox.connected();
    if (!response) return this.answered(undefined);
    this.resent = resends;
    this.nonce = response.nonce;
    runInSlices(
      this.inbox.apply(response),
      () => this.state !== 'closed',
      nack => this.answered(nack),
      error => {
        this.resends++;
        this.failed(`the response could not be applied: ${messageOf(error)}`, true);
      },
    );
  }

  private read(body: Buffer): Response {
    // The decoder drops a byte order mark.
    const text = new TextDecoder().decode(body);
    if (!text.trim()) throw new Error('the response is empty');
    const json = parseResponseJson(text);
    const response = readDiscoveryJson(json, this.env.log);
    const { typeUrl } = this.inbox;
    if (response.typeUrl && !isSameType(response.typeUrl, typeUrl)) {
      throw new Error(`the response ${wrongType(response.typeUrl, `not ${typeUrl}`)}`);
    }
    // `{}` or an error object from something else must not read as "everything is deleted".
    if (!response.typeUrl && !response.version && !Object.hasOwn(json as object, 'resources')) {
      throw new Error('the response is not a DiscoveryResponse');
    }
    return response;
  }

  private answered(nack: string | undefined): void {
    if (this.state === 'closed') return;
    this.nack = nack;
    this.releaseExpiries();
    if (this.hasNewNames) return this.poll();
    this.inbox.requested();
    this.rest();
  }

  private failed(problem: string, reached: boolean): void {
    const { server, settings, lastErrors } = this;
    const { servers } = settings;
    const message = `Polling ${this.path} on the xDS server at ${server.uri} failed: ${problem}`;
    const last = lastErrors.get(server);
    const code = reached ? 'POLL_FAILED' : 'SERVER_UNREACHABLE';
    const error = last?.message === message ? last : new XdsError(code, message);
    lastErrors.set(server, error);
    this.env.log.warn(error.message);
    // The logger is the user's, and may have closed the client.
    if (this.state === 'closed') return;
    this.server = servers[servers.indexOf(server) + 1] ?? servers[0];
    // One server's version may mean something else to the next.
    if (this.server !== server) this.resends++;
    // Watchers hear of it only once every server has been tried.
    if (++this.failures % servers.length !== 0) return this.poll();
    this.rest();
    this.inbox.disconnected(error);
    this.releaseExpiries();
  }

  private releaseExpiries(): void {
    const held = this.heldExpiries ?? [];
    this.heldExpiries = undefined;
    for (const expire of held) expire();
  }

  /** As in Envoy, the jitter is up to the delay itself. */
  private rest(): void {
    const { clock, random } = this.env;
    this.state = 'resting';
    const delayMs = this.settings.refreshMs * (1 + random());
    const dueAt = clock.now() + delayMs;
    this.pending = clock.after(delayMs, () => {
      if (clock.now() - dueAt > LATE_MS) this.heldExpiries = new Set();
      this.poll();
    });
  }
}
