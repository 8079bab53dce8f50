import type { FilterOverrides, HttpFilter } from '../resources/model/routes';
import type { RuntimeSnapshot } from '../util/environment';
import { UNAVAILABLE } from '../util/status';
import type { Filter, Refusal, Runnable } from './filter';
import { findRunnable } from './index';

/** The filters that have work to do under these overrides, which are listed most specific first. */
export function activeFilters(
  chain: readonly HttpFilter[],
  levels: readonly FilterOverrides[],
  runtime: RuntimeSnapshot | undefined,
  protocol: 'grpc' | 'http' = 'grpc',
): readonly Filter[] {
  return chain.flatMap(filter => {
    const { type, problem } = filter;
    // Routes are validated apart from the chain, so an override may be for another type of filter.
    const override = levels
      .map(level => level[filter.name])
      .find(found => found && (problem || found.type === type || found.type === ''));
    if ((override ?? filter).disabled) return [];
    if (problem) {
      const refuse = (): Refusal => ({
        httpStatus: 500,
        grpcStatus: UNAVAILABLE,
        message: problem,
      });
      return { onRequest: refuse, onReroute: refuse };
    }
    const definition = (filter.definition?.() as Runnable | undefined) ?? findRunnable(type);
    if (definition?.httpOnly && protocol === 'grpc') return [];
    const overrides = levels
      .map(level => level[filter.name])
      .flatMap(found => (found?.type === type ? [found.config] : []));
    const { config } = override?.type ? override : filter;
    return definition?.create(config, runtime, filter, overrides) ?? [];
  });
}
