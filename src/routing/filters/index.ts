import type { ExtensionTable, FilterParser } from '../../resources/extensions';

/** The HTTP filters that we have, besides the router. Each loads when a resource first names it. */
const LOADERS = new Map<string, () => FilterParser>([]);

export const filters: ExtensionTable<FilterParser> = { get: type => LOADERS.get(type)?.() };
