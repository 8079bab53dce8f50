// A gateway's Listener may hold what only a proxy can use, and a gRPC client would have to reject.
import { readName } from '../wire/scan';
import type { Validation, ValidationContext } from './validation';

/** The Listeners that each client's gateways serve. A client has one table of filters. */
const names = new WeakMap<ValidationContext['filters'], Set<string>>();
const httpClients = new WeakSet<ValidationContext['filters']>();
const validations = new WeakSet<Validation>();

export function expectGateway({ filters }: Pick<ValidationContext, 'filters'>, name: string): void {
  names.set(filters, (names.get(filters) ?? new Set<string>()).add(name));
}

export function expectHttp({ filters }: Pick<ValidationContext, 'filters'>): void {
  httpClients.add(filters);
}

/** Whether the client has a dispatcher or a gateway. */
export function servesHttp({ filters }: Pick<ValidationContext, 'filters'>): boolean {
  return httpClients.has(filters);
}

/** Notes whether the Listener that `check` is about to read is a gateway's. */
export function noteGateway(bytes: Uint8Array, check: Validation): void {
  if (names.get(check.context.filters)?.has(readName(bytes))) validations.add(check);
}

/** Whether a resource is read as a proxy would read it, rather than by gRPC's rules. */
export function isForProxy(check: Validation): boolean {
  return check.side === 'client' && (check.context.profile === 'envoy' || validations.has(check));
}
