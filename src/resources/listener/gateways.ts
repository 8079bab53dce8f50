// A gateway's Listener may hold what only a proxy can use, and a gRPC client would have to reject.
import { FOR_GRPC } from '../../wire/runtime';
import { readName } from '../../wire/scan';
import type { Validation, ValidationContext } from '../validation';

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

/** The skipped settings, but for those that the client's dispatchers or gateways do use. */
export function worthWarning({ context, skipped }: Validation): readonly string[] {
  return httpClients.has(context.filters)
    ? skipped.filter(path => !path.endsWith(FOR_GRPC))
    : skipped;
}

/** Notes whether the Listener that `check` is about to read is a gateway's. */
export function noteGateway(bytes: Uint8Array, check: Validation): void {
  if (names.get(check.context.filters)?.has(readName(bytes))) validations.add(check);
}

/** Whether a resource is read as a proxy would read it, rather than by gRPC's rules. */
export function isForProxy(check: Validation): boolean {
  return check.side === 'client' && (check.rules.dialsSocketListeners || validations.has(check));
}
