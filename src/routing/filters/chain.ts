import type { FilterOverrides, HttpFilter } from '../../resources/model/routes';
import type { Filter } from './filter';
import { findFilter } from './index';

/** The filters that have work to do under these overrides, which are listed most specific first. */
export function activeFilters(
  chain: readonly HttpFilter[],
  levels: readonly FilterOverrides[],
): readonly Filter[] {
  return chain.flatMap(filter => {
    // Routes are validated apart from the chain, so an override may be for another type of filter.
    const override = levels
      .map(level => level[filter.name])
      .find(found => found && (found.type === filter.type || found.type === ''));
    if ((override ?? filter).disabled) return [];
    return findFilter(filter.type)?.create((override?.type ? override : filter).config) ?? [];
  });
}
