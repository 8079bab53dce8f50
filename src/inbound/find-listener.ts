// Which Listener a served port follows: the one that is named, or the one that a sidecar would use.
import { formatAddress, parseAddress } from '../resources/address';
import { WILDCARD } from '../resources/delivery';
import type { SocketListener } from '../resources/model/listener';
import type { Listener } from '../resources/model/routes';
import { ListenerType } from '../resources/types';
import { XdsError } from '../util/errors';
import { listSome, quote } from '../util/text';
import type { ResourceState } from '../watchers/store/entry';
import type { Resources } from '../watchers/store/store';

export interface PortAddress {
  readonly host: string;
  readonly port: number;
}

export interface FoundListener {
  readonly name: string;
  readonly socket: SocketListener;
}

export interface ListenerWatch {
  /** It is undefined until the control plane has answered. */
  current(): FoundListener | XdsError | undefined;
  cancel(): void;
}

const UNREAD = 'has additional_addresses, which are not supported';

export const isEveryAddress = (host: string): boolean => host === '0.0.0.0' || host === '::';

/** With no `name`, it watches every Listener. */
export function watchListener(
  resources: Resources,
  name: string | undefined,
  address: PortAddress,
  changed: () => void,
): ListenerWatch {
  const subscription = resources.subscribe(ListenerType, name ?? WILDCARD, {
    changed,
    listed: changed,
  });
  return {
    current() {
      if (name !== undefined) return checkNamed(subscription, address);
      const { answered, error } = subscription;
      const all = subscription.covered().filter(each => each.name !== WILDCARD);
      if (answered) return findListener(all, address);
      // A Listener that is for other ports too may be followed by this port's own.
      const own = error && findOwn(servable(all), address);
      return own ?? error;
    },
    cancel: () => subscription.cancel(),
  };
}

/** gRPC's own Listener must have the port's address (gRFC A36). Any other is the user's choice. */
function checkNamed(
  { name, value, error }: ResourceState<Listener>,
  { host, port }: PortAddress,
): FoundListener | XdsError | undefined {
  if (!value) return error;
  const { socket } = value;
  const mismatch = (problem: string): XdsError =>
    new XdsError('LISTENER_MISMATCH', `Listener ${quote(name)} ${problem}`);
  if (!socket || (socket.direction === 'outbound' && !socket.isGrpc))
    return mismatch('is not for a server');
  const fits = [port, 0].some(number => formatAddress(host, number) === socket.address);
  return socket.isGrpc && !fits ? mismatch(`has the address ${socket.address}`) : { name, socket };
}

/** Gives the Listener that a sidecar would give the connections to `address`. */
function findListener(
  all: readonly ResourceState<Listener>[],
  address: PortAddress,
): FoundListener | XdsError {
  const listeners = servable(all);
  const redirected = (
    kind: SocketListener['takesRedirected'],
  ): FoundListener | XdsError | undefined =>
    only(
      preferFamily(
        listeners.filter(
          ({ socket }) => socket.direction === 'inbound' && socket.takesRedirected === kind,
        ),
        address,
      ),
      address,
    );
  const found = redirected('all') ?? findOwn(listeners, address);
  if (found) return found;
  // Nothing tells which port a rejected Listener was for, and it may be stricter than any other.
  const rejected = all.find(({ value, error }) => !value && error?.code === 'RESOURCE_INVALID');
  const unread = listeners.find(
    ({ socket }) => socket.otherAddresses.length > 0 && !socket.takesRedirected,
  );
  const problem = `No inbound Listener has the address ${formatAddress(address.host, address.port)}`;
  const names = listSome(listeners, ({ name }) => quote(name));
  return (
    rejected?.error ??
    (unread &&
      new XdsError('LISTENER_MISMATCH', `${problem}, and ${quote(unread.name)} ${UNREAD}`)) ??
    redirected('unclaimed') ??
    new XdsError('RESOURCE_NOT_FOUND', `${problem}${names && `. There are ${names}`}`)
  );
}

function servable(all: readonly ResourceState<Listener>[]): FoundListener[] {
  return all.flatMap(({ name, value: { socket } = {} as Partial<Listener> }) =>
    socket && socket.direction !== 'outbound' ? { name, socket } : [],
  );
}

function hostOf({ socket }: FoundListener, port?: number): string | undefined {
  const parsed = socket.address === undefined ? undefined : parseAddress(socket.address);
  return parsed && 'host' in parsed && parsed.port === (port ?? parsed.port)
    ? parsed.host
    : undefined;
}

/** The very address beats a wildcard. A port on every address also takes a Listener on just one. */
function findOwn(
  listeners: readonly FoundListener[],
  address: PortAddress,
): FoundListener | XdsError | undefined {
  const { host, port } = address;
  const tests: ((other: string) => boolean)[] = isEveryAddress(host)
    ? [() => true]
    : [other => formatAddress(other, port) === formatAddress(host, port), isEveryAddress];
  for (const test of tests) {
    const fitting = listeners.filter(each => {
      const other = hostOf(each, port);
      return other !== undefined && test(other);
    });
    if (fitting.length > 0) return only(preferFamily(fitting, address), address);
  }
  return undefined;
}

/** A mesh with both families of addresses has the same Listener twice. */
function preferFamily(listeners: FoundListener[], { host }: PortAddress): FoundListener[] {
  const same = listeners.filter(each => hostOf(each)?.includes(':') === host.includes(':'));
  return same.length > 0 ? same : listeners;
}

function only(
  listeners: readonly FoundListener[],
  { port }: PortAddress,
): FoundListener | XdsError | undefined {
  if (listeners.length <= 1) return listeners[0];
  const names = listSome(listeners, ({ name }) => quote(name));
  const problem = `Port ${port} fits the Listeners ${names}; choose one with \`host\` or \`listener\``;
  return new XdsError('LISTENER_MISMATCH', problem);
}
