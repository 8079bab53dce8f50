// What the validators need to know of filters, which parse their own configuration.
import type { Validation } from '../validation';

export interface FilterParser<Config = unknown> {
  /** The message name of its configuration in a filter chain. */
  readonly type: string;
  parse(bytes: Uint8Array, check: Validation): Config;
}

/** Finds an extension by the message name of its configuration, loading it on first use. */
export interface ExtensionTable<T> {
  get(type: string): T | undefined;
}
