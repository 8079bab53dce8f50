// A setting that only HTTP requests use is skipped for gRPC calls, which is worth a warning only
// while the client has no dispatcher or gateway.
import { FOR_GRPC } from '../../wire/runtime';
import type { Validation, ValidationContext } from '../validation';

/** A client has one table of filters, which stands for it here. */
const httpClients = new WeakSet<ValidationContext['filters']>();

export function expectHttp({ filters }: Pick<ValidationContext, 'filters'>): void {
  httpClients.add(filters);
}

/** The skipped settings, but for those that the client's dispatchers or gateways do use. */
export function worthWarning({ context, skipped }: Validation): readonly string[] {
  return httpClients.has(context.filters)
    ? skipped.filter(path => !path.endsWith(FOR_GRPC))
    : skipped;
}
