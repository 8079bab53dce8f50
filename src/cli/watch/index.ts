import { meshOf } from '../../client/mesh-of';
import type { XdsDump } from '../../inspect/dump';
import { XdsError } from '../../util/errors';
import { type ConnectOptions, withClient } from '../connect';
import { untilInterrupted } from '../interrupt';
import { bad, bold, dim, good, type Terminal, warn } from '../terminal';
import { clockTime, seconds } from '../words';
import { type Change, changesBetween, type Facts, factsOf } from './facts';

/** For what raises no event, such as a rejected resource that is mended. */
const POLL_MS = 250;
/** Polling takes at most this share of the time, however large the mesh. */
const MAX_LOAD = 0.05;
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
    const { events } = meshOf(xds).reporting;
    for (const event of ['connection', 'nack', 'expiry'] as const)
      events.add(event, lookSoon, false);
    lookSoon();
    try {
      await terminal.waiting(
        'Waiting for the control plane',
        Promise.race([answered, interrupted]),
      );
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
