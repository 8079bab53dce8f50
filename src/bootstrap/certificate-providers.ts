import type { ProviderConfig } from '../resources/model/tls';
import type { Log } from '../util/log';
import { quote } from '../util/text';
import { Field } from './field';
import { readWatchedFiles } from './tls-config';

/** gRFC A29. A plugin that we lack is an error only for a resource that names its instance. */
export function readCertificateProviders(field: Field, log: Log): Map<string, ProviderConfig> {
  const providers = new Map<string, ProviderConfig>();
  for (const [instance, value] of Object.entries(field.object())) {
    const entry = new Field(value, `${field.path}[${quote(instance)}]`);
    const plugin = entry.get('plugin_name').string();
    if (!plugin) throw entry.get('plugin_name').error('is required');
    const isKnown = plugin.toLowerCase() === 'file_watcher';
    const files = isKnown ? readWatchedFiles(entry.get('config'), log) : undefined;
    providers.set(instance, { plugin, files });
  }
  return providers;
}
