"""Reads trees of image files. Folders, tar archives and zip archives all follow the same rules.

`reader.read` runs these steps. Until the last, it reads little but file names and labels.

1. List the files, called members: `containers`, `tar_archive`, `zip_archive`.
2. Group the files of each sample: `layout_patterns` for `layout=`, or else `voc_yolo_folders`, `file_grouping`
   and `mask_detection`.
3. Infer splits and classes from the folders: `folder_roles`. The result is a `tree.Tree`.
4. Read the tables and annotation files that name images: `metadata`, `annotation_files`, `annotation_join`,
   `name_resolver`.
5. Assign the rows to splits, and build a table for each: `split_assignment`, `table_building`.
6. Warn of likely mistakes: `layout_warnings`, `unused_files`.
7. Read the images, one part at a time: `parts`.

A sample's first image is called its photo, as opposed to its masks or further images.
"""
