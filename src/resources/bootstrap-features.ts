import type { ServerFeatures } from './server-features';

/** The features of what the bootstrap itself holds or names, which is trusted. */
export const BOOTSTRAP_FEATURES: ServerFeatures = {
  ignoreResourceDeletion: false,
  failOnDataErrors: false,
  resourceTimerIsTransient: false,
  trusted: true,
};
