import http, { type ClientRequest, type IncomingMessage } from 'node:http';
import https, { type RequestOptions } from 'node:https';
import { parseAddress } from '../resources/address';
import type { Feed, Inbox, Source } from '../resources/delivery';
import type { ApiTransport } from '../resources/model/config-source';
import { isSameType, wrongType } from '../resources/type-url';
import type { NodeIdentity, ServerConfig } from '../rpc/server-config';
import { connectionOptions } from '../rpc/server-tls';
import { runInSlices, type Timer } from '../util/clock';
import { atLeastOne } from '../util/collections';
import { direct } from '../util/direct';
import type { Environment } from '../util/environment';
import { messageOf, XdsError } from '../util/errors';
import { truncate } from '../util/text';
import type { Node } from '../wire/requests';
import { parseResponseJson, readDiscoveryJson } from './json-response';
import type { Response } from './responses';
import { pathOf } from './services';

const INVALID_ARGUMENT = 3;
const JSON_TYPE = 'application/json';
/** A poll that begins this long after its time was held up by a stall of ours. */
const LATE_MS = 100;

/** One endpoint of a server's cluster. */
interface RestServer {
  readonly config: ServerConfig;
  readonly address: string;
}

interface RestSettings extends Pick<ApiTransport, 'refreshMs' | 'requestTimeoutMs'> {
  readonly servers: readonly [RestServer, ...RestServer[]];
  readonly maxResponseBytes: number;
  readonly nodeJson: object;
  readonly env: Environment;
}

interface Client {
  readonly bootstrap: { node: NodeIdentity };
  readonly settings: { node: Node; maxResponseBytes: number; env: Environment };
}

/** A response with no body says that nothing has changed. */
type Outcome = { readonly body?: Buffer } | { readonly problem: string; readonly reached: boolean };

/** Polls `/v3/discovery:*` for each resource type that is subscribed to. */
export function createRestSource(
  description: string,
  transport: ApiTransport,
  configs: readonly ServerConfig[],
  { bootstrap, settings: { node, maxResponseBytes, env } }: Client,
): Source & { readonly pollers: readonly Feed[] } {
  const servers = atLeastOne(
    configs.flatMap(config =>
      (config.cluster?.addresses ?? ['']).map(address => ({ config, address })),
    ),
  );
  const { locality } = bootstrap.node;
  const nodeJson = {
    ...bootstrap.node,
    locality: locality && { ...locality, subZone: undefined, sub_zone: locality.subZone },
    user_agent_name: node.userAgentName,
    user_agent_version: node.userAgentVersion,
    client_features: node.clientFeatures,
  };
  const settings = { ...transport, servers, maxResponseBytes, nodeJson, env };
  const pollers: Poller[] = [];
  return {
    description,
    pollers,
    attach(inbox) {
      const path = pathOf(inbox.typeUrl, 'REST');
      if (!path) throw new TypeError(`${inbox.typeUrl} has no REST path`);
      const poller = new Poller(inbox, path, settings);
      pollers.push(poller);
      return poller;
    },
    close: () => pollers.forEach(poller => poller.close()),
  };
}

/** Polls for one resource type, one request at a time. */
class Poller implements Feed {
  readonly answersEverySubscription = true;
  private server: RestServer;
  private state: 'resting' | 'polling' | 'closed' = 'resting';
  /** The request in flight, or the wait for the next. */
  private pending: Timer | undefined;
  private waking: NodeJS.Immediate | undefined;
  /** Whether names were added since the last request began. */
  private hasNewNames = false;
  /** Counts the reasons to have everything sent again, and `resent` those that were met. */
  private resends = 0;
  private resent = 0;
  /** During a late poll, it holds the expiries that wait for the outcome. */
  private heldExpiries: Set<() => void> | undefined;
  private nonce = '';
  private nack: string | undefined;
  /** The failures since the last poll that worked. */
  private failures = 0;
  private readonly lastErrors = new Map<RestServer, XdsError>();

  constructor(
    private readonly inbox: Inbox,
    private readonly path: string,
    private readonly settings: RestSettings,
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
      node: settings.nodeJson,
      resource_names: inbox.wildcard ? [] : inbox.names(),
      type_url: inbox.typeUrl,
      response_nonce: this.nonce || undefined,
      error_detail: nack && { code: INVALID_ARGUMENT, message: nack },
    });
    this.pending = post(this.server, this.path, json, settings, outcome =>
      this.received(outcome, resends),
    );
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
    for (const { message } of this.lastErrors.values()) this.settings.env.log.forget(message);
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
    const text = new TextDecoder('utf-8', { fatal: true }).decode(body);
    if (!text.trim()) throw new Error('the response is empty');
    const json = parseResponseJson(text);
    const response = readDiscoveryJson(json, this.settings.env.log);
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
    const message = `Polling ${this.path} on the xDS server at ${server.config.uri} failed: ${problem}`;
    const last = lastErrors.get(server);
    const code = reached ? 'POLL_FAILED' : 'SERVER_UNREACHABLE';
    const error = last?.message === message ? last : new XdsError(code, message);
    lastErrors.set(server, error);
    this.settings.env.log.warn(error.message);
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
    const { clock, random } = this.settings.env;
    this.state = 'resting';
    const delayMs = this.settings.refreshMs * (1 + random());
    const dueAt = clock.now() + delayMs;
    this.pending = clock.after(delayMs, () => {
      if (clock.now() - dueAt > LATE_MS) this.heldExpiries = new Set();
      this.poll();
    });
  }
}

/** Makes one poll. `done` is called once, later, unless the poll is cancelled. */
function post(
  server: RestServer,
  path: string,
  json: string,
  { requestTimeoutMs: timeoutMs, maxResponseBytes, env }: RestSettings,
  done: (outcome: Outcome) => void,
): Timer {
  let request: ClientRequest | undefined;
  let reached = false;
  let over = false;
  const cancel = (): void => {
    over = true;
    timer.cancel();
    request?.destroy();
  };
  const fail = (problem: string): void => {
    if (over) return;
    cancel();
    done({ problem, reached });
  };
  const timer = env.clock.after(timeoutMs, () => {
    fail(`no complete answer within the request_timeout of ${timeoutMs / 1000} s`);
  });

  const read = (response: IncomingMessage): void => {
    const { statusCode = 0, headers } = response;
    reached = true;
    response.on('error', () => fail('the connection closed in the middle of the response'));
    if (statusCode !== 200 && statusCode !== 304) {
      // A redirect could take the node's metadata and our credentials to any other server.
      const isRedirect = statusCode >= 300 && statusCode < 400;
      return fail(`HTTP status ${statusCode}${isRedirect ? '; redirects are not followed' : ''}`);
    }
    const tooLarge = `the response is over the maxResponseBytes limit of ${maxResponseBytes}`;
    if (statusCode === 200 && Number(headers['content-length']) > maxResponseBytes) {
      return fail(tooLarge);
    }
    const chunks: Buffer[] = [];
    let size = 0;
    response.on('data', (chunk: Buffer) => {
      size += chunk.length;
      if (size > maxResponseBytes) fail(tooLarge);
      else chunks.push(chunk);
    });
    response.on('end', () => {
      if (over) return;
      over = true;
      timer.cancel();
      done(statusCode === 200 ? { body: Buffer.concat(chunks) } : {});
    });
  };

  try {
    request = startRequest(server, path).on('response', read);
    request.on('socket', socket => socket.unref());
    // Where a name has several addresses and all fail, the error has a code but no message.
    request.on('error', ({ message, code }: NodeJS.ErrnoException) => fail(message || `${code}`));
    request.end(json);
  } catch (error) {
    queueMicrotask(() => fail(messageOf(error)));
  }
  return { cancel };
}

/** Throws if a TLS file or a token cannot be read. */
function startRequest({ config, address }: RestServer, path: string): ClientRequest {
  const { cluster, credentials, metadata = [] } = config;
  if (!cluster || !['insecure', 'tls_context'].includes(credentials.type)) {
    throw new Error('a REST server must be a static cluster');
  }
  const place = parseAddress(address);
  const family = { v4: 4, v6: 6 }[cluster.family as string];
  const options: RequestOptions = {
    ...('path' in place ? { socketPath: place.path } : { ...place, family }),
    method: 'POST',
    path,
    headers: {
      ...Object.fromEntries(metadata.map(([name, value]) => [name, value.reveal()])),
      host: cluster.authority,
      'content-type': JSON_TYPE,
      accept: JSON_TYPE,
    },
    // A shared agent could lend a connection that was verified against other names.
    agent: false,
  };
  if (credentials.type !== 'tls_context') return http.request(direct(options));
  const tls = { ...connectionOptions(credentials.tls, cluster), ALPNProtocols: ['http/1.1'] };
  return https.request(direct({ ...options, ...tls }));
}
