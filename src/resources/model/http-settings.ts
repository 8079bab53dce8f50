/** What a connection manager sets for HTTP requests alone. Whatever is unset has Envoy's default. */
export interface HttpSettings {
  /** Zero is none. Unset is 5 minutes. */
  readonly streamIdleMs?: number;
  /** Whether each upgrade, by its name in lower case, is allowed. */
  readonly upgrades?: ReadonlyMap<string, boolean>;
}
