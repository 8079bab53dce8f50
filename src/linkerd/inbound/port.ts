// One application port: its connections, from their first byte, and its policy.
import { once } from 'node:events';
import type { AddressInfo, Socket } from 'node:net';
import { addressBits } from '../../routing/address-bits';
import { messageOf } from '../../util/errors';
import type { LinkerdContext } from '../context';
import type { TappedExchange } from '../tap/registry';
import { TlsAcceptor } from './accept';
import type { Application, Gatekeeper } from './application';
import { Connection } from './connection';
import { defaultPolicyOf, PENDING } from './defaults';
import { detect, type Protocol } from './detect';
import { Guard } from './guard';
import type { Answer, PortPolicy } from './policy';
import type { InboundRequest } from './request';
import { tapRequestOf } from './tapping';
import { PolicyWatch } from './watch';

/** How long requests in flight may take once the port is closed. */
const GRACE_MS = 30_000;

export class Port implements Gatekeeper {
  watch: PolicyWatch | undefined;
  private readonly guard: Guard;
  private readonly application: Application;
  private readonly acceptor: TlsAcceptor | undefined;
  private readonly connections = new Set<Connection>();
  /** As `addressBits` gives it. Unset if it listens on every address. */
  private address: string | undefined;
  private closing: Promise<void> | undefined;
  private emptied: (() => void) | undefined;

  constructor(
    private readonly context: LinkerdContext,
    adapt: (port: Gatekeeper) => Application,
    private readonly onClose: () => void,
  ) {
    const { config, env, identity } = context;
    const policy = config.controllers.policy ? PENDING : defaultPolicyOf(config.inbound);
    this.guard = new Guard(policy, env);
    this.acceptor = identity && new TlsAcceptor(identity, { requiresCertificate: false });
    this.application = adapt(this);
  }

  get number(): number {
    return this.guard.port;
  }

  async listen(port: number, host: string | undefined, allowsLoopback: boolean): Promise<void> {
    const { listener } = this.application;
    try {
      await once(listener.listen({ port, host }), 'listening');
    } catch (error) {
      this.application.release();
      throw error;
    }
    const { address, port: number } = listener.address() as AddressInfo;
    this.guard.port = number;
    this.address = address === '::' || address === '0.0.0.0' ? undefined : addressBits(address);
    listener.on('error', error =>
      this.context.env.log.warn(`Port ${this.number}: ${error.message}`),
    );
    this.watch = new PolicyWatch(this.context, this.number, allowsLoopback, this.apply);
  }

  accept(socket: Socket): void {
    const connection = Connection.of(socket, this.context.env);
    if (!connection || !this.track(connection)) return;
    detect(socket, protocol => {
      if (protocol !== 'tls') return this.serve(connection, protocol);
      if (!this.acceptor) return connection.refuse('it began TLS, and no identity is configured');
      connection.secure(this.acceptor, secured =>
        detect(secured, inner => this.serve(connection, inner)),
      );
    });
  }

  /** Takes a connection that came by the shared port. */
  take(connection: Connection): void {
    // A server that listens on loopback alone is not for other pods, by this way either.
    const { localAddress } = connection.caller.peer;
    if (this.address !== undefined && this.address !== addressBits(localAddress)) {
      return connection.refuse(`port ${this.number} is not served on the address that it called`);
    }
    connection.awaited = 'send its first bytes';
    if (this.track(connection)) detect(connection.socket, inner => this.serve(connection, inner));
  }

  judge(request: InboundRequest, { caller }: Connection): Answer | undefined {
    return this.guard.judge(request, caller);
  }

  tap(request: InboundRequest, { caller }: Connection): TappedExchange | undefined {
    const { taps } = this.context;
    if (!taps.active || !this.guard.policy.rules) return undefined;
    return taps.begin(tapRequestOf(request, caller, this.number, this.guard.policy));
  }

  stopped(): void {
    void this.close(Infinity);
  }

  describe(): object {
    const { name, protocol } = this.guard.policy;
    const connections = this.connections.size;
    return { port: this.number, policy: name, protocol, ...this.watch?.describe(), connections };
  }

  close(graceMs = GRACE_MS): Promise<void> {
    if (this.connections.size > 0 && graceMs < Infinity) {
      const timer = this.context.env.clock.after(graceMs, () => {
        for (const connection of this.connections) connection.destroy();
      });
      queueMicrotask(() => void this.closing?.then(() => timer.cancel()));
    }
    return (this.closing ??= this.drain());
  }

  /** Closes, and leaves the server fit to be served again. */
  async abandon(): Promise<void> {
    await this.close(0);
    this.application.release();
  }

  private async drain(): Promise<void> {
    this.onClose();
    this.application.close();
    for (const connection of this.connections) {
      if (connection.awaited) connection.destroy();
      else connection.session?.close();
    }
    if (this.connections.size > 0) await new Promise<void>(resolve => (this.emptied = resolve));
    // Until now, a change of policy could still revoke a connection.
    this.watch?.cancel();
  }

  private readonly apply = (policy: PortPolicy): void => {
    this.guard.update(policy);
    for (const connection of this.connections) {
      const { awaited, caller, upgrade } = connection;
      if (!awaited && !this.guard.admits(caller, upgrade)) connection.destroy();
    }
  };

  private track(connection: Connection): boolean {
    if (this.closing) {
      connection.destroy();
      return false;
    }
    this.connections.add(connection);
    connection.socket.once('close', () => {
      this.connections.delete(connection);
      if (this.connections.size === 0) this.emptied?.();
    });
    return true;
  }

  private serve(connection: Connection, protocol: Protocol): void {
    if (protocol === 'tls') return connection.refuse('it began TLS inside the TLS of the mesh');
    if (!this.guard.admits(connection.caller)) return connection.destroy();
    connection.established();
    // As Node's own servers have it. Its HTTP/2 would never notice a caller that has hung up.
    connection.socket.allowHalfOpen = protocol === 'http1';
    try {
      this.application.serve(connection, protocol);
    } catch (error) {
      connection.refuse(`the server could not take it: ${messageOf(error)}`);
    }
  }
}
