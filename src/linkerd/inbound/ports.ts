// All that one client serves.
import { Server as GrpcServer } from '@grpc/grpc-js';
import { Server as HttpServer } from 'node:http';
import { XdsError } from '../../util/errors';
import type { LinkerdContext } from '../context';
import type { Application, Gatekeeper } from './application';
import { identities } from './connection';
import { grpcApplication } from './grpc-application';
import { httpApplication } from './http-application';
import type { ServedPort, ServeOptions } from './index';
import { Port } from './port';
import { SharedPort } from './shared-port';

export { identities };

const all = new WeakMap<LinkerdContext, Ports>();
/** A node:http server's `emit` is replaced for good, so it can be served only once. */
const taken = new WeakSet<HttpServer>();

export function portsOf(context: LinkerdContext): Ports {
  let ports = all.get(context);
  if (!ports) all.set(context, (ports = new Ports(context)));
  return ports;
}

function adapt(server: GrpcServer | HttpServer, port: Gatekeeper): Application {
  if (server instanceof GrpcServer) return grpcApplication(server, port);
  if (!(server instanceof HttpServer)) {
    throw new TypeError('`server` must be a Server of @grpc/grpc-js or of node:http');
  }
  if (server.listening || taken.has(server)) {
    throw new TypeError(
      '`server` is listening, or has been served before: `serve` makes it listen',
    );
  }
  taken.add(server);
  const application = httpApplication(server, port);
  return { ...application, release: () => (taken.delete(server), application.release()) };
}

class Ports {
  private readonly ports = new Map<number, Port>();
  private shared: SharedPort | undefined;

  constructor(private readonly context: LinkerdContext) {
    context.addDump('inbound', () => [...this.ports.values()].map(port => port.describe()));
  }

  async serve(server: GrpcServer | HttpServer, options: ServeOptions): Promise<ServedPort> {
    const { context } = this;
    const { host, allowLoopback = true } = options;
    if (!Number.isInteger(options.port)) throw new TypeError('`port` must be a whole number');
    if (typeof allowLoopback !== 'boolean')
      throw new TypeError('`allowLoopback` must be a boolean');
    this.checkOpen();
    const port: Port = new Port(
      context,
      gatekeeper => adapt(server, gatekeeper),
      () => this.remove(port),
    );
    await port.listen(options.port, host, allowLoopback);
    let inboundPort;
    try {
      this.checkOpen();
      // The transport header names a port, and no address.
      if (this.ports.has(port.number)) throw new Error(`Port ${port.number} is served already`);
      this.ports.set(port.number, port);
      inboundPort = await this.openShared()?.listening;
      this.checkOpen();
    } catch (error) {
      await port.abandon();
      throw error;
    }
    const forget = context.onClose(() => port.close());
    return {
      port: port.number,
      inboundPort,
      async ready({ signal } = {}) {
        await port.watch?.ready(signal);
        await context.identity?.whenReady(signal);
      },
      close: ({ graceMs } = {}) => port.close(graceMs).then(forget),
    };
  }

  private checkOpen(): void {
    if (this.context.closed) throw new XdsError('CLIENT_CLOSED', 'The LinkerdClient is closed');
  }

  private openShared(): SharedPort | undefined {
    const { context, ports } = this;
    const { identity, config } = context;
    const address = config.inbound.listenAddress;
    if (!identity || !address) return undefined;
    return (this.shared ??= new SharedPort(context, identity, address, port => ports.get(port)));
  }

  private remove(port: Port): void {
    if (this.ports.get(port.number) === port) this.ports.delete(port.number);
    if (this.ports.size > 0) return;
    this.shared?.close();
    this.shared = undefined;
  }
}
