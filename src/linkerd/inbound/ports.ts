// All that one client serves.
import type { Server as GrpcServer } from '@grpc/grpc-js';
import type { Server as HttpServer } from 'node:http';
import { XdsError } from '../../util/errors';
import type { LinkerdContext } from '../context';
import type { ServedPort, ServeOptions } from './index';
import { ApplicationPort, SharedPort } from './port';

export { identityBehind } from './identity';

const all = new WeakMap<LinkerdContext, Ports>();

export function portsOf(context: LinkerdContext): Ports {
  let ports = all.get(context);
  if (!ports) all.set(context, (ports = new Ports(context)));
  return ports;
}

class Ports {
  private readonly ports = new Map<number, ApplicationPort>();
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
    const port: ApplicationPort = new ApplicationPort(context, server, () => this.remove(port));
    let inboundPort;
    try {
      await port.listen(options.port, host, allowLoopback);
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
    return (this.shared ??= new SharedPort(context.env, identity, address, ports));
  }

  private remove(port: ApplicationPort): void {
    if (this.ports.get(port.number) === port) this.ports.delete(port.number);
    if (this.ports.size > 0) return;
    this.shared?.close();
    this.shared = undefined;
  }
}
