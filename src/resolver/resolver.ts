import { type ChannelOptions, experimental, Metadata, status } from '@grpc/grpc-js';
import { leaseMesh, type MeshLease, registration } from '../client/default-client';
import { formatTargetName, type TargetName } from '../resources/target-name';
import { percentDecode } from '../resources/xdstp';
import { holdProcess, type Timer } from '../util/clock';
import { messageOf } from '../util/errors';
import type { ClusterCell } from '../watchers/graph/cluster-cell';
import type { TargetHandle, TargetObserver } from '../watchers/graph/target';
import { RoutedCall } from './call';
import {
  BALANCER_NAME,
  type BalancerHost,
  ChannelRouter,
  XdsBalancerConfig,
} from './channel-router';
import type { Router } from './route-plan';

/**
 * One channel's resolver and config selector. grpc-js is given a config once each time the channel
 * leaves idle. Later changes reach calls through the selector and the picker, which never change.
 */
export class XdsResolver
  implements experimental.Resolver, experimental.ConfigSelector, TargetObserver, BalancerHost
{
  private readonly registered = registration.mesh;
  private readonly name: TargetName;
  private readonly authority: string;
  private active: { lease: MeshLease; handle: TargetHandle } | undefined;
  private channel: ChannelRouter | undefined;
  /** For the call that wakes an idle channel, which needs a timeout before the routes are back. */
  private lastRouter: Router | undefined;
  /** Why the target could not be opened. */
  private failure: string | undefined;
  private waitingRoom: WaitingRoom | undefined;

  constructor(
    private readonly target: experimental.GrpcUri,
    private readonly listener: experimental.ResolverListener,
    private readonly options: ChannelOptions,
  ) {
    this.name = nameOf(target);
    this.authority = options['grpc.default_authority'] ?? XdsResolver.getDefaultAuthority(target);
  }

  /** grpc-js builds a URL from this, and a name may hold what no host can. */
  static getDefaultAuthority(target: experimental.GrpcUri): string {
    const host = percentDecode(target.path.slice(target.path.lastIndexOf('/') + 1));
    if (/^[\w.~:[\]-]+$/.test(host) && URL.canParse(`http://${host}`)) return host;
    return host.replace(/[^a-z\d-]/gi, '-').replace(/^(?=\d|$)/, 'xds-');
  }

  updateResolution(): void {
    if (this.channel) return;
    try {
      this.active ??= this.activate();
    } catch (error) {
      this.failure = `${this.format(this.name)}: ${messageOf(error)}`;
    }
    // grpc-js forbids an answer before this returns.
    process.nextTick(() => this.targetChanged([]));
  }

  targetChanged(cells: readonly ClusterCell[]): void {
    if (this.channel) this.channel.targetChanged(cells);
    else this.report();
    this.admitWaiting();
  }

  private report(): void {
    const handle = this.active?.handle;
    const { table, scopes, error } = handle?.target ?? {};
    if (table ?? scopes) return this.configure();
    const details = handle ? error && handle.explain(error).message : this.failure;
    if (!details) return;
    const failure = { code: status.UNAVAILABLE, details, metadata: new Metadata() };
    this.listener({ ok: false, error: failure }, {}, { ok: false, error: failure }, '');
  }

  attach(helper: experimental.ChannelControlHelper): void {
    if (!this.active) return;
    const { handle, lease } = this.active;
    const { options, target, authority } = this;
    this.channel ??= new ChannelRouter(handle, lease.mesh, { helper, options, target, authority });
    this.admitWaiting();
  }

  invoke(method: string, metadata: Metadata, channelId: number): RoutedCall {
    const call = this.newCall(method, metadata, channelId, this.authority);
    const { channel, lastRouter } = this;
    const router = channel?.routerFor(call);
    if (channel && router && call.begin(router, channel.env)) return call;
    if (lastRouter) call.route(lastRouter, { random: Math.random });
    if (call.waitsForReady || !this.isBroken(call)) {
      (this.waitingRoom ??= new WaitingRoom()).enter(call);
    }
    return call;
  }

  unref(): void {
    // The selector holds nothing that the resolver does not.
  }

  /** Called when the channel closes and when it goes idle, which look the same. */
  destroy(): void {
    this.lastRouter = this.channel?.router ?? this.lastRouter;
    this.channel?.close();
    this.active?.handle.release();
    this.active?.lease.release?.();
    this.channel = this.active = this.failure = undefined;
    this.waitingRoom?.dismiss(() => true);
  }

  protected newCall(...given: ConstructorParameters<typeof RoutedCall>): RoutedCall {
    return new RoutedCall(...given);
  }

  protected lease(): MeshLease {
    return leaseMesh(this.registered, this.options);
  }

  protected format(name: TargetName): string {
    return formatTargetName(name);
  }

  private isBroken(call: RoutedCall): boolean {
    return (
      this.failure !== undefined || this.active?.handle.target.routingFor(call).error !== undefined
    );
  }

  private admitWaiting(): void {
    const { channel, waitingRoom } = this;
    if (channel) waitingRoom?.admit(channel);
    // The picker gives these the reason.
    waitingRoom?.dismiss(call => !call.waitsForReady && this.isBroken(call));
  }

  private activate(): NonNullable<XdsResolver['active']> {
    const lease = this.lease();
    const host = this.options['grpc.default_authority'] ?? this.name.name;
    try {
      return { lease, handle: lease.mesh.openTarget(this.name, host, this) };
    } catch (error) {
      lease.release?.();
      throw error;
    }
  }

  private configure(): void {
    this.lastRouter = undefined;
    const loadBalancingConfig = [{ [BALANCER_NAME]: new XdsBalancerConfig(this) }];
    this.listener(
      { ok: true, value: [] },
      { [experimental.CHANNEL_ARGS_CONFIG_SELECTOR_KEY]: this },
      { ok: true, value: { methodConfig: [], loadBalancingConfig } },
      '',
    );
  }
}

/** grpc-js reads `xds://orders` as having no authority and the path `//orders`. */
function nameOf({ authority = '', path }: experimental.GrpcUri): TargetName {
  if (!authority && path.startsWith('//')) return { authority: path.slice(2), name: '' };
  return { authority, name: percentDecode(authority ? path : path.replace(/^\//, '')) };
}

/** Never seen, since the call has its status already. */
const ENDED = new Error('The call has ended');

/**
 * Holds the calls that start with no route, as when a channel wakes from idle or a scope is loaded
 * on demand. grpc-js runs a call's filters and reads its retry policy before its first pick, so a
 * call that waited in the picker would miss them.
 */
export class WaitingRoom {
  private readonly calls = new Map<RoutedCall, () => void>();
  private hold: Timer | undefined;

  enter(call: RoutedCall): void {
    this.hold ??= holdProcess();
    call.waitingRoom = this;
    call.routed = new Promise((resolve, reject) => {
      // grpc-js would go on to queue an ended call for a pick, which holds it and the process.
      this.calls.set(call, () => (call.ended ? reject(ENDED) : resolve()));
    });
  }

  leave(call: RoutedCall): void {
    this.calls.get(call)?.();
    this.calls.delete(call);
    call.waitingRoom = undefined;
    if (this.calls.size > 0) return;
    this.hold?.cancel();
    this.hold = undefined;
  }

  admit(channel: ChannelRouter): void {
    for (const call of this.calls.keys()) {
      const router = channel.routerFor(call);
      if (!router || !call.begin(router, channel.env)) continue;
      // grpc-js has fixed the call's deadline by now.
      if (call.plan && call.methodConfig.timeout) {
        call.startTimeouts(call.plan, channel).endWithin(call.plan.timeoutMs);
      }
      this.leave(call);
    }
  }

  /** Lets calls go on with no route. */
  dismiss(which: (call: RoutedCall) => boolean): void {
    for (const call of this.calls.keys()) if (which(call)) this.leave(call);
  }
}
