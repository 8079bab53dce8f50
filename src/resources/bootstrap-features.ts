import type { ServerFeatures } from './model/config-source';

/** The features of what the bootstrap itself holds or names, which is trusted. */
export const BOOTSTRAP_FEATURES: ServerFeatures = {
  ignoreResourceDeletion: false,
  failOnDataErrors: false,
  resourceTimerIsTransient: false,
  trusted: true,
};
