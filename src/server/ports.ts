// The inside of an XdsServer, which loads when the first one is made.
import { Metadata, type Server, ServerCredentials, status, type StatusObject } from '@grpc/grpc-js';
import { EventEmitter } from 'node:events';
import { isIPv4, isIPv6 } from 'node:net';
import { leaseMesh, registration } from '../client/default-client';
import { XdsClient } from '../client/xds-client';
import type { XdsMesh } from '../client/xds-provider';
import { guardGrpcServer } from '../inbound/grpc-server';
import { checkGrace, DRAIN_GRACE_MS, ListenerPort } from '../inbound/listener-port';
import type { Application } from '../inbound/port';
import { formatAddress } from '../resources/address';
import { fillTemplate } from '../resources/xdstp';
import { isSameCredentials, XdsServerCredentials } from '../rpc/grpc-internals';
import { XdsError } from '../util/errors';
import { quote } from '../util/text';
import type { XdsServerOptions } from './xds-server';

type BindCallback = (error: Error | null, port: number) => void;
type StateListener = (state: StatusObject) => void;

function parse(address: string): { host: string; port: number } | undefined {
  const [, v6 = '', v4 = '', port] = /^(?:\[(.+)\]|([^:]+)):(\d{1,5})$/.exec(address) ?? [];
  const isValid = (isIPv6(v6) || isIPv4(v4)) && Number(port) <= 65535;
  return isValid ? { host: v6 || v4, port: Number(port) } : undefined;
}

interface Binding {
  readonly credentials: ServerCredentials;
  /** The callbacks of `bindAsync`, until the port serves. */
  readonly waiting: BindCallback[];
  readonly listeners: Set<StateListener>;
}

export class Ports {
  readonly events = new EventEmitter();
  private readonly mesh: XdsMesh;
  private readonly template: string;
  private readonly drainGraceMs: number;
  private readonly maxStreams: number;
  private readonly bound = new Map<ListenerPort, Binding>();
  /** These include unbound ones that still have connections. */
  private readonly live = new Set<ListenerPort>();
  private release: (() => void) | undefined;
  private isShutDown = false;

  constructor(
    private readonly server: Server,
    options: XdsServerOptions,
  ) {
    const { client, drainGraceTimeMs = DRAIN_GRACE_MS } = options;
    this.drainGraceMs = checkGrace('drainGraceTimeMs', drainGraceTimeMs);
    this.maxStreams = options['grpc.max_concurrent_streams'] ?? Infinity;
    if (client !== undefined && !(client instanceof XdsClient)) {
      throw new TypeError('`client` must be an XdsClient');
    }
    const lease = client
      ? leaseMesh(XdsClient.meshOf(client), {})
      : leaseMesh(registration.mesh, options);
    this.mesh = lease.mesh;
    this.release = lease.release;
    const template = this.mesh.provider.bootstrap.serverListenerTemplate;
    if (!template) {
      this.release?.();
      const problem = 'An XdsServer needs server_listener_resource_name_template in the bootstrap';
      throw new XdsError('BOOTSTRAP_INVALID', problem);
    }
    this.template = template;
  }

  bind(address: string, credentials: ServerCredentials, callback: BindCallback): void {
    if (this.isShutDown) throw new Error('bindAsync called after shutdown');
    if (!(credentials instanceof ServerCredentials)) {
      throw new TypeError('creds must be a ServerCredentials object');
    }
    if (typeof callback !== 'function') throw new TypeError('callback must be a function');
    const parsed = parse(address);
    if (!parsed) {
      throw new TypeError(`An XdsServer binds to IP:port, but got ${quote(String(address))}`);
    }
    const existing = parsed.port === 0 ? undefined : this.find(address);
    const binding = existing && this.bound.get(existing);
    if (binding) {
      if (!isSameCredentials(credentials, binding.credentials)) {
        const error = new Error(`${address} already bound with incompatible credentials`);
        process.nextTick(callback, error, 0);
      } else if (existing.isServing) process.nextTick(callback, null, existing.number);
      else binding.waiting.push(callback);
      return;
    }
    const isXds = credentials instanceof XdsServerCredentials;
    const own = isXds ? credentials.getFallbackCredentials() : credentials;
    const guard = (): Application => guardGrpcServer(this.server, { credentials: own });
    const { template, drainGraceMs, maxStreams } = this;
    const port: ListenerPort = new ListenerPort(this.mesh, guard, {
      ...parsed,
      listenerName: bound => fillTemplate(template, bound),
      drainGraceMs,
      maxStreams,
      overridesOwnTls: isXds,
      stateChanged: error => this.stateChanged(port, error),
    });
    this.bound.set(port, { credentials, waiting: [callback], listeners: new Set() });
    this.live.add(port);
    void port.finished.then(() => {
      this.live.delete(port);
      port.application.release();
    });
    port.listen().catch((error: Error) => this.remove(port, 0, error));
  }

  unbind(address: string): void {
    const port = this.find(address);
    if (port) this.remove(port, this.drainGraceMs);
  }

  drain(address: string, graceMs: number): void {
    this.find(address)?.drain(checkGrace('graceTimeMs', graceMs));
  }

  listenersOf(address: string): Set<StateListener> | undefined {
    const port = this.find(address);
    return port && this.bound.get(port)?.listeners;
  }

  /** Resolves once every connection has closed. */
  async shutDown(graceMs: number): Promise<void> {
    this.isShutDown = true;
    const ports = [...this.live];
    for (const port of ports) this.remove(port, graceMs);
    await Promise.all(ports.map(port => port.finished));
    this.release?.();
    this.release = undefined;
  }

  /** The user's code runs on a tick of its own, so that what it throws or does finds us in order. */
  private stateChanged(port: ListenerPort, error: XdsError | undefined): void {
    const entry = this.bound.get(port);
    if (!entry) return;
    const { address } = port;
    if (!error || error.code === 'CLIENT_CLOSED') {
      for (const callback of entry.waiting.splice(0)) {
        process.nextTick(callback, error ?? null, error ? 0 : port.number);
      }
    }
    process.nextTick(() => {
      if (error) this.events.emit('notServing', address, error);
      else this.events.emit('serving', address);
      const code = error ? status.UNAVAILABLE : status.OK;
      for (const listener of [...entry.listeners]) {
        listener({ code, details: error?.message ?? 'Serving', metadata: new Metadata() });
      }
    });
  }

  private find(address: string): ListenerPort | undefined {
    const parsed = parse(address);
    const wanted = parsed && formatAddress(parsed.host, parsed.port);
    return [...this.bound.keys()].find(port => port.address === wanted);
  }

  private remove(port: ListenerPort, graceMs: number, error?: Error): void {
    for (const callback of this.bound.get(port)?.waiting ?? []) {
      process.nextTick(
        callback,
        error ?? new Error(`${port.address} was unbound before it served`),
        0,
      );
    }
    this.bound.delete(port);
    void port.close(graceMs);
  }
}
