// Subscribes to what a dump is to show, and waits for it.
import { setTimeout as sleep } from 'node:timers/promises';
import { XdsClient } from '../../client/xds-client';
import type { XdsDump } from '../../inspect/dump';
import type { Listener, RouteConfiguration } from '../../resources/model/routes';
import { ListenerType, RouteConfigurationType } from '../../resources/types';
import { percentDecode } from '../../resources/xdstp';
import type { XdsError } from '../../util/errors';
import type { Client } from '../connect';

const LOOK_MS = 50;

export interface Gathered {
  readonly dump: XdsDump;
  readonly isComplete: boolean;
}

/** With no `target` it takes every Listener. If `signal` aborts, it gives what has arrived. */
export async function gather(
  xds: Client,
  target: string | undefined,
  signal: AbortSignal,
): Promise<Gathered> {
  let listeners: EveryListener | undefined;
  if (target !== undefined) xds.watchTarget(target);
  else if (xds instanceof XdsClient) listeners = new EveryListener(xds);
  else throw new Error('Linkerd cannot list its targets: name one, or use --from');
  // A large response is taken in slices, so one look could fall between two of its resources.
  for (let calmLooks = 0, pause = LOOK_MS; ;) {
    await sleep(pause, undefined, { signal }).catch(() => undefined);
    const start = performance.now();
    const dump = xds.dump();
    pause = Math.max(LOOK_MS, 2 * (performance.now() - start));
    const isCalm =
      isCutOff(dump) ||
      (dump.targets.every(({ state }) => state !== 'warming') &&
        dump.linkerd?.identity?.state !== 'pending' &&
        (listeners?.hasSettled(dump) ?? true));
    calmLooks = isCalm ? calmLooks + 1 : 0;
    if (calmLooks > 1 || signal.aborted) return { dump, isComplete: isCalm };
  }
}

/** Whether everything that was asked has failed, so that nothing more is on its way. */
function isCutOff({ servers, sources }: XdsDump): boolean {
  const asked = [...servers, ...sources.filter(({ kind }) => kind !== 'static')];
  const inUse = asked.filter(each => !('state' in each) || each.state !== 'idle');
  return inUse.length > 0 && inUse.every(({ error }) => error);
}

/** Opens a target for each virtual host of each Listener that a client could dial. */
class EveryListener {
  private readonly awaitedRoutes = new Set<string>();
  private readonly opened = new Set<string>();
  private hasHeard = false;
  private hasNews = false;

  constructor(private readonly xds: XdsClient) {
    xds
      .watch(ListenerType, '*')
      .on('update', listener => this.follow(listener))
      .on('error', ({ stage }: XdsError) => (this.hasHeard ||= stage !== 'connection'));
  }

  hasSettled({ servers, sources }: XdsDump): boolean {
    const { hasNews } = this;
    this.hasNews = false;
    // A response that lists nothing raises no event.
    const lists = [...servers, ...sources]
      .flatMap(({ types }) => types)
      .filter(({ typeUrl, wildcard }) => wildcard && typeUrl === ListenerType.typeUrl);
    const hasAnswer = this.hasHeard || lists.every(({ version }) => version);
    return hasAnswer && !hasNews && this.awaitedRoutes.size === 0;
  }

  private follow({ name: listener, http, discovery }: Listener): void {
    this.hasHeard = this.hasNews = true;
    const name = this.targetOf(listener);
    if (!name || !(http ?? discovery)) return;
    const routes = http?.routes;
    if (typeof routes !== 'string') return this.open(name, routes);
    this.awaitedRoutes.add(listener);
    const arrived = (configuration?: RouteConfiguration): void => {
      this.awaitedRoutes.delete(listener);
      this.open(name, configuration);
    };
    this.xds
      .watch(RouteConfigurationType, routes)
      .on('update', arrived)
      .on('error', () => arrived());
  }

  private open(name: string, routes: RouteConfiguration | undefined): void {
    // A domain matches itself, even one with a wildcard.
    const hosts = routes?.virtualHosts.map(({ domains }, _, all) =>
      domains.includes(name) || (all.length === 1 && domains.includes('*'))
        ? name
        : (domains[0] ?? name),
    );
    for (const host of hosts?.length ? hosts : [name]) {
      const key = JSON.stringify([name, host]);
      if (this.opened.has(key)) continue;
      this.opened.add(key);
      const observer = { targetChanged: () => undefined };
      const mesh = XdsClient.meshOf(this.xds);
      mesh.openTarget({ authority: '', name }, host, observer).target.name = name;
    }
  }

  /** Undoes the bootstrap's template for Listener names. */
  private targetOf(listener: string): string | undefined {
    const { listenerTemplate } = XdsClient.meshOf(this.xds).provider.bootstrap;
    const [prefix = '', suffix] = listenerTemplate.split('%s');
    if (suffix === undefined) return listener === prefix ? listener : undefined;
    if (!listener.startsWith(prefix) || !listener.endsWith(suffix)) return undefined;
    const name = listener.slice(prefix.length, listener.length - suffix.length);
    return prefix.startsWith('xdstp:') ? percentDecode(name) : name;
  }
}
