'use strict';

const { spawnSync } = require('node:child_process');
const fs = require('node:fs');
const { Rig } = require('.');

const USAGE = `Runs a live Istio in the folder RIG_DIR, until it is taken down.

  up                    Start Kubernetes and istiod, and apply mesh.yaml
  apply FILE            Apply objects, and wait for every ACK
  delete FILE           Delete objects, and wait for every ACK
  pod NAME...           Start pods, without their applications
  exec POD COMMAND...   Run a command as a pod's application
  start POD COMMAND...  The same in the background, with its log in RIG_DIR/log
  stop POD              End a pod's application
  istiod start|stop     Start or end istiod
  debug PAGE            Print one of istiod's debug pages, such as syncz
  kubectl ARGS...       Run kubectl, which must be on the PATH
  down                  End everything`;

const folder = process.env.RIG_DIR;

function attached({ command: [program, ...args], env }) {
  process.exitCode = spawnSync(program, args, { env, stdio: 'inherit' }).status ?? 1;
}

const COMMANDS = {
  up: () => Rig.up({ folder, detached: true, values: process.env.RIG_VALUES }),
  apply: (rig, file) => rig.apply(fs.readFileSync(file, 'utf8')).then(() => rig.settle()),
  delete: (rig, file) => rig.delete(fs.readFileSync(file, 'utf8')).then(() => rig.settle()),
  async pod(rig, ...names) {
    for (const pod of await rig.startPods(...names)) console.log(pod.name, pod.ip);
  },
  exec: (rig, pod, ...command) => attached(rig.pod(pod).asApplication(command)),
  start: (rig, pod, ...command) => console.log(rig.pod(pod).start(command)),
  stop: (rig, pod) => rig.pod(pod).stop(),
  istiod: (rig, verb) => (verb === 'stop' ? rig.stopIstiod() : rig.startIstiod()),
  debug: async (rig, page) => console.log(JSON.stringify(await rig.debug(page), null, 2)),
  kubectl(rig, ...args) {
    const command = rig.inHub(['kubectl', `--kubeconfig=${rig.folder}/kubeconfig`, ...args]);
    attached({ command, env: rig.env });
  },
  down: rig => rig.down(),
};

async function main(verb, ...args) {
  if (!folder || !Object.hasOwn(COMMANDS, verb)) throw new Error(USAGE);
  await COMMANDS[verb](new Rig(folder), ...args);
}

main(...process.argv.slice(2)).catch(error => {
  console.error(error.message);
  process.exitCode = 1;
});
