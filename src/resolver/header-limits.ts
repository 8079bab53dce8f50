// Holds a channel's calls to the limits that its Listener sets on headers.
import { status } from '@grpc/grpc-js';
import type { Exchange, Refusal } from '../filters/filter';
import type { ConnectionManager, HttpFilter } from '../resources/model/routes';
import { applyUnderscores, findExcess } from '../routing/header-limits';
import type { RoutedCall } from './call';

/** The Listener's filters, after one for those limits if it has any. */
export function filtersWithLimits({ filters, settings }: ConnectionManager): readonly HttpFilter[] {
  const limits = settings?.gateway ?? {};
  const { maxHeaderBytes, maxHeaderCount, underscores = 'allow' } = limits;
  if (!maxHeaderBytes && !maxHeaderCount && underscores === 'allow') return filters;
  const onRequest = (exchange: Exchange): Refusal | undefined => {
    const call = exchange.request as RoutedCall;
    const flat = Object.entries(call.editMetadata(undefined).toHttp2Headers()).flatMap(
      ([name, values]) => [values].flat().flatMap(value => [name, String(value)]),
    );
    const excess = findExcess(flat, call.path, limits);
    if (excess) return { grpcStatus: status.RESOURCE_EXHAUSTED, message: `The call has ${excess}` };
    const refused = applyUnderscores(
      flat,
      names => names.forEach(name => exchange.removeRequestHeader?.(name)),
      limits,
    );
    return refused ? { httpStatus: 400, message: `The call has ${refused}` } : undefined;
  };
  const definition = { create: () => ({ onRequest }) };
  const name = 'header_limits';
  return [
    { name, type: name, config: {}, disabled: false, definition: () => definition },
    ...filters,
  ];
}
