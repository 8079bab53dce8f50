// RENAME: this file goes once nothing imports it. Use the provider's `context` and `settings`.
import type { ServerFeatures } from '../resources/server-features';
import type { ValidationContext } from '../resources/validation';
import type { XdsProvider } from './xds-provider';

export type ServerSettings = XdsProvider['settings'];

export function contextOf(
  { context }: ServerSettings,
  features: ServerFeatures,
  server: number | undefined,
  source?: ValidationContext['source'],
): ValidationContext {
  return { ...context, features, server, source };
}
