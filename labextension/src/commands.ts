/** The commands behind the buttons and the palette. */
import type { JupyterFrontEnd } from '@jupyterlab/application';

import { clean, load, park, restore, resume } from './actions/kernel';
import { endOrphan } from './actions/orphans';
import { release } from './actions/release';
import { Task } from './actions/task';
import { COMMANDS, type IProps } from './components/common';

export function addCommands(app: JupyterFrontEnd, { model, trans }: IProps, panel: string): void {
  const { commands, serviceManager } = app;
  commands.addCommand(COMMANDS.open, {
    label: trans.__('Show GPU Memory'),
    execute: () => app.shell.activateById(panel)
  });
  const onAKernel = [
    [COMMANDS.load, trans.__('Track GPU Memory in This Kernel'), load],
    [COMMANDS.clean, trans.__('Clean GPU Memory…'), clean],
    [COMMANDS.park, trans.__("Park the Kernel's GPU Tensors"), park],
    [COMMANDS.resume, trans.__("Resume the Kernel's Parked GPU Tensors"), resume],
    [COMMANDS.release, trans.__("Release the Kernel's GPU Memory…"), release],
    [COMMANDS.restore, trans.__('Restore the Variables That a Release Kept'), restore]
  ] as const;
  for (const [command, label, action] of onAKernel) {
    commands.addCommand(command, {
      label,
      isEnabled: args => !!(args.kernel ?? model.kernel),
      execute: args => {
        const id = (args.kernel as string | undefined) ?? model.kernel?.id;
        return Task.run(model, serviceManager, trans, async task =>
          action(task, await task.target(id))
        );
      }
    });
  }
  commands.addCommand(COMMANDS.end, {
    label: trans.__('End an Orphaned GPU Process…'),
    execute: args =>
      Task.run(model, serviceManager, trans, task =>
        endOrphan(task, args.pid as number | undefined)
      )
  });
}
