import { CLUSTER, ENDPOINTS, LISTENER, ResourceIndex, ROUTES } from '../../admin/view/resources';
import { meshOf } from '../../client/base-client';
import type { XdsDump } from '../../inspect/dump';
import { LINKERD_STATES, linkerdStates } from '../../inspect/dump/linkerd';
import { percent } from '../../routing/describe';
import { XdsError } from '../../util/errors';
import { type ConnectOptions, withClient } from '../connect';
import {
  bad,
  bold,
  clockTime,
  dim,
  good,
  seconds,
  type Terminal,
  untilInterrupted,
  warn,
} from '../terminal';

/** Polling finds what raises no event, such as a rejected resource that is mended. */
const POLL_MS = 250;
/** Polling takes at most this share of the time, however large the mesh. */
const MAX_LOAD = 0.05;
const EVENTS = ['connection', 'nack', 'expiry'] as const;
const MARKS = { added: good('+'), changed: warn('~'), removed: warn('-') };

/** Runs until interrupted. Throws if no control plane answers in time. */
export function runWatch(
  target: string,
  options: ConnectOptions,
  terminal: Terminal,
): Promise<void> {
  const interrupted = untilInterrupted();
  return withClient(target, options, terminal, async (xds, signal) => {
    let facts: Facts = new Map();
    let timer: NodeJS.Timeout | undefined;
    let isOver = false;
    let onAnswer = (): void => undefined;
    const answered = new Promise<void>((resolve, reject) => {
      onAnswer = resolve;
      const problem = `no control plane answered within ${seconds(options.timeout)}`;
      signal.addEventListener('abort', () => reject(new XdsError('SERVER_UNREACHABLE', problem)));
    });
    const lookIn = (ms: number): void => {
      clearTimeout(timer);
      if (!isOver) timer = setTimeout(look, ms);
    };
    const look = (): void => {
      const start = performance.now();
      const dump = xds.dump();
      const before = facts;
      facts = factsOf(dump, before);
      lookIn(Math.max(POLL_MS, (performance.now() - start) / MAX_LOAD));
      for (const change of changesBetween(before, facts)) print(change, options, terminal);
      if (hasAnswer(dump)) onAnswer();
    };
    const lookSoon = (): void => lookIn(0);
    xds.watchTarget(target).on('update', lookSoon).on('remove', lookSoon).on('error', lookSoon);
    for (const event of EVENTS) meshOf(xds).reporter.add(event, lookSoon, false);
    lookSoon();
    try {
      const first = Promise.race([answered, interrupted]);
      await terminal.waiting('Waiting for the control plane', first);
      await interrupted;
    } finally {
      isOver = true;
      clearTimeout(timer);
    }
  });
}

function hasAnswer({ servers, targets }: XdsDump): boolean {
  return (
    servers.some(({ state, error }) => state === 'connected' && !error) ||
    targets.some(({ state }) => state !== 'warming')
  );
}

function print(event: Change, { json }: ConnectOptions, terminal: Terminal): void {
  const time = new Date();
  if (json) return terminal.json({ time, ...event }, { oneLine: true });
  const { kind, name, change, was, now, fault } = event;
  // What a fault's old text says is over, and would only bury the news.
  const showsOld = change === 'changed' && (kind === 'route' || kind === 'endpoint');
  terminal.line(
    dim(clockTime(time)),
    ' ',
    fault ? bad('!') : MARKS[change],
    kind === 'resource' ? ' ' : ` ${kind} `,
    bold(name),
    now !== undefined && `: ${now}`,
    showsOld && dim(` (was ${was})`),
  );
}

/** One thing that can change, and how it stands. */
export interface Fact {
  readonly kind: 'connection' | 'target' | 'route' | 'cluster' | 'endpoint' | 'resource';
  readonly name: string;
  readonly state: string;
  readonly isFault: boolean;
  /** This is compared in place of `state`, where it is set. */
  readonly content?: string;
}

export interface Change {
  readonly kind: Fact['kind'];
  readonly name: string;
  readonly change: 'added' | 'changed' | 'removed';
  readonly was?: string;
  readonly now?: string;
  readonly fault: boolean;
}

/** Facts by their kind and name. */
export type Facts = ReadonlyMap<string, Fact>;

const keyOf = ({ kind, name }: Pick<Fact, 'kind' | 'name'>): string => `${kind} ${name}`;

function factsOf(dump: XdsDump, earlier: Facts): Facts {
  const all = [...connections(dump, earlier), ...resources(dump), ...graph(dump)];
  for (const { subject: name, state, error } of linkerdStates(dump)) {
    const text = error ? `${state}: ${error}` : state;
    all.push({ kind: 'resource', name, state: text, isFault: !!error });
  }
  return new Map(all.map(fact => [keyOf(fact), fact]));
}

function* changesBetween(before: Facts, after: Facts): Iterable<Change> {
  for (const [key, { kind, name, state, content, isFault }] of after) {
    const old = before.get(key);
    if (old && (old.content ?? old.state) === (content ?? state)) continue;
    const change = old ? 'changed' : 'added';
    yield { kind, name, change, was: old?.state, now: state, fault: isFault };
  }
  for (const [key, { kind, name, state }] of before) {
    if (!after.has(key)) yield { kind, name, change: 'removed', was: state, fault: false };
  }
}

function* connections({ servers, sources }: XdsDump, earlier: Facts): Iterable<Fact> {
  const kind = 'connection';
  for (const { uri: name, state, error } of servers) {
    const last = earlier.get(keyOf({ kind, name }));
    if (error) yield { kind, name, state: `down: ${error}`, content: 'down', isFault: true };
    else if (state === 'connected') yield { kind, name, state, isFault: false };
    // The moment between two streams is no news.
    else if (last) yield last;
  }
  for (const { kind: transport, description: name, error } of sources) {
    if (transport !== 'static')
      yield { kind, name, state: error ? `down: ${error}` : 'in use', isFault: !!error };
  }
}

function* resources(dump: XdsDump): Iterable<Fact> {
  const index = ResourceIndex.of(dump);
  // With an Envoy bootstrap the client also holds every other Listener and Cluster.
  const relevant = new Set([
    ...dump.targets.map(({ listener }) => index.get(LISTENER, listener)),
    ...dump.targets
      .flatMap(({ tables }) => tables.filter(({ inline }) => !inline))
      .map(({ routeConfiguration }) => index.get(ROUTES, routeConfiguration)),
    ...dump.clusters.map(({ name }) => index.get(CLUSTER, name)),
    ...dump.clusters.map(({ endpointsName }) => index.get(ENDPOINTS, endpointsName)),
  ]);
  for (const found of index.all()) {
    const { kind, name, state, version, rejectedVersion, error, value } = found;
    const isFault = state !== 'ACKED';
    // A fault elsewhere may be in what the target is about to use.
    if (state === 'REQUESTED' || !(isFault || relevant.has(found) || dump.linkerd)) continue;
    const shown = (dump.linkerd && LINKERD_STATES.get(state)) ?? state;
    const about = isFault ? rejectedVersion : version;
    yield {
      kind: 'resource',
      name: `${kind} ${name}`,
      state: `${shown}${about ? ` version ${about}` : ''}${error ? `: ${error}` : ''}`,
      // State of the World gives a new version to resources that have not changed.
      content: JSON.stringify([state, error, value ?? version]),
      isFault,
    };
  }
}

function* graph({ targets, clusters }: XdsDump): Iterable<Fact> {
  const seen = new Map<string, number>();
  for (const { scope, routes } of targets.flatMap(({ tables }) => tables)) {
    for (const { match, action, clusters: to } of routes) {
      const label = scope === undefined ? match : `${match} in scope ${scope}`;
      const count = (seen.get(label) ?? 0) + 1;
      seen.set(label, count);
      const state = action || to.map(({ name, share }) => `${name} ${percent(share)}`).join(', ');
      const name = count > 1 ? `${label} (${count})` : label;
      yield { kind: 'route', name, state, isFault: false };
    }
  }
  for (const { name, kind, policy, members, error, endpoints } of clusters) {
    if (!kind && !error) continue;
    const state = error?.message ?? `${kind}, ${members ? members.join(' then ') : policy}`;
    yield { kind: 'cluster', name, state, isFault: !!error };
    for (const { address, health, weight, priority, locality } of members ? [] : endpoints) {
      const details = [`health ${health}`, `weight ${weight}`, `priority ${priority}`, locality];
      const state = details.filter(Boolean).join(', ');
      yield { kind: 'endpoint', name: `${name} ${address}`, state, isFault: false };
    }
  }
  for (const { name, state, error } of targets) {
    if (state === 'warming') continue;
    const text = error ? `${state}: ${error.message}` : state;
    yield { kind: 'target', name, state: text, isFault: state === 'broken' };
  }
}
