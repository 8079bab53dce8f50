import type { ConfigSource } from './config-source';
import type { ConnectionDemands } from './http-settings';
import type { ConnectionManager, FilterConfig } from './routes';

/** The configuration of a filter, sent apart from its Listener (ECDS). */
export interface ExtensionConfig {
  readonly name: string;
  /** The message name of the configuration. */
  readonly type: string;
  /** Set for an HTTP filter that we run. */
  readonly filter?: FilterConfig;
  /** Set for an HTTP connection manager. */
  readonly http?: ConnectionManager;
  /** Set for a type that is not supported, unless `skipFilters` lists it. */
  readonly unsupported?: true;
}

/** A filter's `config_discovery`. */
export interface ExtensionSource {
  /** Of the filter, and so of its resource. */
  readonly name: string;
  readonly source: ConfigSource | undefined;
  /** The message names that its configuration may have. */
  readonly types: readonly string[];
  readonly defaultConfig: ExtensionConfig | undefined;
  /** Whether the Listener waits for the first answer. */
  readonly warms: boolean;
  /** Whether a configuration that is not supported is skipped. */
  readonly optional: boolean;
  /** @internal For a connection manager, what its Listener asks of a gateway's connections. */
  readonly connection?: ConnectionDemands;
}
